"""Stages on the triton target: run by the interpreter, and compiled for each GPU."""

import pytest
import torch
from hypothesis import Phase, given, settings

import compiled_optim as co
from compiled_optim.state.scalars import ScalarState
from tests.support.authors import AUTHORS, assert_agree, descend, pair
from tests.support.random_rules import TIMES, check_rule, optimizer_of, programs, shape_lists
from tests.support.slow import slow, slow_if
from tests.support.staged import STAGED, assert_like_the_rule, run, staged
from tests.support.twins import give_gradients, parameters
from tests.targets.triton.workers import interpreted


@pytest.mark.parametrize(
    "case", [slow_if(case == "muon", case) for case in STAGED]
)  # NorMuon has its stages.
@interpreted
def test_equals_the_rule(case):
    optimizer = co.compile_step(
        staged(case, shapes := [(40, 70), (40, 72), (2, 3, 5)]), "triton", strict=True
    )
    assert_like_the_rule(case, run(optimizer, steps=2), shapes, steps=2)
    assert {bucket.target for bucket in co.explain(optimizer).buckets} == {"triton"}


@interpreted
def test_every_way_to_walk_a_grid():
    """Small matrices, aligned tiles and others; several partial results for rows, columns and matrices."""

    def direction(g):
        matrices = g.amax((1, 2), keepdim=True) + g.mean((1, 2), keepdim=True)
        return g.mean(1, True) * g.amax(2, True) + matrices * g.mean() + g % 0.75

    give_gradients(params := parameters([(300, 3, 3), (2, 35, 72), (2, 33, 67), (1, 1100, 1)]))
    expected = [param.detach() - direction(param.grad) for param in params]
    co.compile_step(optimizer_of(direction)(params, {"lr": 1.0}), "triton", strict=True).step()
    torch.testing.assert_close(params, expected)


@interpreted
def test_the_last_prologue_advances_the_counts(monkeypatch):
    optimizer = co.compile_step(staged("lamb", shapes := [(5, 7), (9,)], fused=True), "triton", strict=True)
    monkeypatch.setattr(ScalarState, "count_step", lambda *_: pytest.fail("counted on the host"))
    assert_like_the_rule("lamb", run(optimizer), shapes)
    assert [float(state["step"]) for state in optimizer.state.values()] == [3, 3]


@pytest.mark.parametrize("name", AUTHORS)
@interpreted
def test_equal_to_the_authors_packages(name):
    optimizer, reference = pair(name, parameters([(9, 7), (33,)]))
    co.compile_step(optimizer, "triton", strict=True)
    assert_agree(descend(optimizer, range(4)), descend(reference, range(4)))
    assert {bucket.target for bucket in co.explain(optimizer).buckets} == {"triton"}


@slow
@interpreted
def test_random_rules():
    @settings(max_examples=8 * TIMES, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
    @given(programs, shape_lists)
    def check(program, shapes):
        check_rule(program, shapes, "triton", steps=1)

    check()
