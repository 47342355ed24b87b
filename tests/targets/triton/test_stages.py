"""Stages on the triton target: run by the interpreter, and compiled for each GPU."""

import pytest

import compiled_optim as co
from tests.support.staged import STAGED, assert_like_eager, run, staged
from tests.targets.triton.workers import interpreted


@pytest.mark.parametrize("case", STAGED)
@interpreted
def test_equals_eager(case):
    optimizer = co.compile_step(
        staged(case, shapes := [(40, 70), (40, 70), (2, 3, 5)]), "triton", strict=True
    )
    assert_like_eager(case, run(optimizer, steps=2), shapes, steps=2)
    assert {bucket.target for bucket in co.explain(optimizer).buckets} == {"triton"}
