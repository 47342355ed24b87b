"""Cases that repeat what a quicker one shows, on more models or sizes. `make test-slow` runs them."""

import os

import pytest

slow = pytest.mark.skipif(not os.environ.get("COMPILED_OPTIM_TEST_SLOW"), reason="make test-slow runs it")


def slowly(*values):
    return pytest.param(*values, marks=slow)
