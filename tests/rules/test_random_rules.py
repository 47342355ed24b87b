"""Seeded random rules with reductions. `COMPILED_OPTIM_TEST_PROGRAMS=10` runs ten times as many."""

import pytest
from hypothesis import example, given, settings

from tests.support.random_rules import TIMES, check_rule, programs, shape_lists


@pytest.mark.parametrize(("target", "count"), [("eager", 12), ("cpu", 2)])
def test_a_step_is_the_rules_update(target, count):
    @settings(max_examples=count * TIMES)
    @given(programs, shape_lists)
    # A row of one element is its mean, and must still be the old weight's.
    @example(([("mean", 1, (-1,), True)] * 3, (0, 4, 4, 4)), [(2, 1, 1), (3, 2, 8)])
    def check(program, shapes):
        check_rule(program, shapes, target)

    check()
