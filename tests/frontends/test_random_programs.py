"""Seeded random programs through the backend. COMPILED_OPTIM_TEST_PROGRAMS=10 runs ten times as many."""

import os
import warnings

import pytest
import torch
from hypothesis import given, settings

import compiled_optim as co
from tests.support.programs import programs
from tests.support.slow import EVERYTHING

TIMES = int(os.environ.get("COMPILED_OPTIM_TEST_PROGRAMS", "1"))


def check(program, target):
    torch._dynamo.reset()
    compiled = torch.compile(
        program.function(), backend="compiled_optim", options={"target": target}, fullgraph=True
    )
    with warnings.catch_warnings():
        if any("same memory" in sharing for sharing in program.sharing):
            warnings.filterwarnings("ignore", ".*share memory", co.FallbackWarning)
        torch.testing.assert_close(
            program.run(compiled), program.run(program.function()), rtol=1e-5, atol=1e-5
        )


@settings(max_examples=(100 if EVERYTHING else 50) * TIMES)
@given(programs(wider=True))
def test_passes_keep_the_meaning(program):
    check(program, "eager")


@settings(max_examples=(12 if EVERYTHING else 8) * TIMES)
@given(programs(wider=True))
def test_cpu_target_with_inductor_taking_the_rest(program):
    check(program, "cpu")


@pytest.mark.usefixtures("few_slots")
@settings(max_examples=4 * TIMES)
@given(programs(wider=True))
def test_inductor_target(program):
    check(program, "inductor")
