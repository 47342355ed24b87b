"""Rules with reductions through torchair."""

import pytest

import compiled_optim as co
from tests.ascend.cases.checks import assert_safe
from tests.support.staged import STAGED, assert_like_eager, run, staged

SHAPES = [(6, 8)] * 3


@pytest.mark.parametrize("case", STAGED)
def test_a_graph_call_per_stage_and_shape(case, device, engine):
    optimizer = co.compile_step(staged(case, SHAPES, device), "ascend", strict=True)
    assert_like_eager(case, run(optimizer), SHAPES)
    before = len(engine.runs)
    optimizer.step()
    stages = int(co.explain(optimizer).buckets[0].route.split()[0])
    assert len(engine.runs) - before == stages + (case == "watched")  # Its scales take a pass of their own.
    assert_safe(engine.runs[before:])


@pytest.mark.parametrize("case", ["lamb", "adafactor", "muon", "lars_int8"])
def test_in_the_whole_training_graph(case, device, engine):
    optimizer = co.compile_step(staged(case, SHAPES[:1], device), "ascend", strict=True)
    (param,) = optimizer.param_groups[0]["params"]
    train = co.compile_train_step(lambda grad: (param * grad).sum(), optimizer)

    def step():
        grad, param.grad = param.grad, None
        train(grad)

    assert_like_eager(case, run(optimizer, step), SHAPES[:1])
    assert len(set(engine.runs[-3:])) == 1
