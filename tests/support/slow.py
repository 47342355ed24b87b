"""Cases that repeat what a quicker one shows for more options or models. `make test-slow` runs them."""

import os

import pytest

EVERYTHING = bool(os.environ.get("COMPILED_OPTIM_TEST_SLOW"))
slow = pytest.mark.skipif(not EVERYTHING, reason="make test-slow runs it")


def slowly(*values):
    return pytest.param(*values, marks=slow)


def slow_if(condition, *values, **keywords):
    return pytest.param(*values, marks=[slow] if condition else [], **keywords)
