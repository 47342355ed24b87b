"""Inductor's cache may have been filled on a CPU with wider registers, as a shared or copied one is."""

import copy
import platform

import pytest
import torch

import compiled_optim as co
from tests.support.processes import in_new_process


def train_through_inductor():
    """The hook makes forward and backward separate graphs, of which the second compiles late."""
    torch.manual_seed(0)
    weight, batch = torch.randn(77, requires_grad=True), torch.randn(77)
    expected = copy.deepcopy(weight)
    (expected * batch).sin().sum().backward()
    torch.optim.SGD([expected], lr=0.1, foreach=False).step()

    optimizer = co.compile_step(co.SGD([weight], lr=0.1), "inductor")
    optimizer.register_step_pre_hook(lambda *_: None)
    with pytest.warns(co.FallbackWarning, match="step hooks"):
        co.compile_train_step(lambda x: (weight * x).sin().sum(), optimizer)(batch)
    torch.testing.assert_close(weight, expected)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the setting is x86's")
def test_narrower_registers_get_their_own_code():
    train_through_inductor()
    in_new_process(train_through_inductor, ATEN_CPU_CAPABILITY="default")
