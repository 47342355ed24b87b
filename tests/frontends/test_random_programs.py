import warnings

import pytest
import torch
from hypothesis import given, settings

import compiled_optim as co
from tests.support.programs import programs


def check(program, target):
    torch._dynamo.reset()
    compiled = torch.compile(
        program.function(), backend="compiled_optim", options={"target": target}, fullgraph=True
    )
    with warnings.catch_warnings():
        if "same memory" in program.sharing:
            warnings.filterwarnings("ignore", ".*share memory", co.FallbackWarning)
        torch.testing.assert_close(
            program.run(compiled), program.run(program.function()), rtol=1e-5, atol=1e-5
        )


@settings(max_examples=150)
@given(programs())
def test_passes_keep_the_meaning(program):
    check(program, "eager")


@settings(max_examples=15)
@given(programs())
def test_cpu_target(program):
    check(program, "cpu")


@pytest.mark.usefixtures("few_slots")
@settings(max_examples=6)
@given(programs())
def test_inductor_target(program):
    check(program, "inductor")
