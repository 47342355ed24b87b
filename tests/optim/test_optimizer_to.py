"""`optimizer_to`, with the meta device standing in for a second one."""

import dataclasses

import pytest
import torch

import compiled_optim as co
from tests.support.configurations import WITH_A_RULE, build
from tests.support.twins import Twins, give_gradients, parameters


def devices(optimizer):
    return {(key, value.device.type) for state in optimizer.state.values() for key, value in state.items()}


@pytest.mark.parametrize("name", WITH_A_RULE)
def test_all_but_step_moves(name):
    optimizer = co.optimizer_to(build(name, params := parameters(), "cpu"), "cpu")
    give_gradients(params)
    optimizer.step()
    keys = {key for key, _ in devices(optimizer)}
    assert keys and co.optimizer_to(optimizer, "meta") is optimizer
    assert devices(optimizer) == {(key, "cpu" if key == "step" else "meta") for key in keys}
    assert all(param.is_cpu for param in params)


@pytest.mark.parametrize("flag", ["capturable", "fused"])
def test_step_moves_where_the_kernel_reads_it(flag):
    optimizer = Twins(lr=torch.tensor(0.01), **{flag: True}).step().optimizer
    assert {device for _, device in devices(co.optimizer_to(optimizer, "meta"))} == {"meta"}
    assert optimizer.param_groups[0]["lr"].is_meta


@pytest.mark.parametrize("frozen", [False, True])
def test_dataclasses_and_containers(frozen):
    @dataclasses.dataclass(frozen=frozen)
    class Extra:
        count: int
        history: list

    first, second = parameters([(2,), (3,)])
    optimizer = torch.optim.SGD([first, second])
    optimizer.state[first] = {"nested": (torch.ones(2), {"deep": torch.ones(1)}), "note": "text"}
    optimizer.state[second] = Extra(3, [torch.ones(3)])
    state = co.optimizer_to(optimizer, "meta").state
    assert state[first]["nested"][0].is_meta and state[first]["nested"][1]["deep"].is_meta
    assert (state[first]["note"], state[second].count) == ("text", 3)
    assert state[second].history[0].is_meta != frozen


def test_bad_arguments_change_nothing():
    twins = Twins().step()
    with pytest.raises(RuntimeError, match="nowhere"):
        co.optimizer_to(twins.optimizer, "nowhere")
    with pytest.raises(TypeError, match="but got Linear"):
        co.optimizer_to(torch.nn.Linear(1, 1), "cpu")
    twins.step().check()
