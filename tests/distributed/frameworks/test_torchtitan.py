"""torchtitan's optimizer container over FSDP2, against itself with torch's fused AdamW."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import compiled_optim as co
from tests.distributed.frameworks.recipes import recipe
from tests.distributed.ranks import on_two_ranks
from tests.distributed.training import (
    FP8,
    assert_close,
    assert_equal,
    assert_ran_on,
    network,
    sharded,
    train,
)

# The class, its options, and the dtype in which it keeps the moments.
CASES = {
    "AdamW": ("AdamW", {}, torch.float32),
    "AdamW with bf16 moments": ("AdamW", {"moment_dtype": "bfloat16"}, torch.bfloat16),
    "FusedAdam": ("FusedAdam", {}, torch.float32),
    "FusedAdam with bf16 moments": ("FusedAdam", {"moment_dtype": "bfloat16"}, torch.bfloat16),
    "FusedAdam with fp8 moments": ("FusedAdam", {"moment_dtype": "float8_e4m3fn"}, FP8),
}


def build(name, options, compiled=True, seed=0):
    from torchtitan.components import optim

    cls = optim.AdamW if name == "AdamW" else recipe("torchtitan").FusedAdam
    model = sharded(network(seed=seed))
    config = optim.OptimizersContainer.Config(
        optimizers=[
            cls.Config(pattern="bias", lr=1e-2, weight_decay=0.0, **options),
            cls.Config(pattern=".*", lr=1e-2, weight_decay=0.1, **options),
        ]
    )
    container = config.build(model_parts=[model])
    return model, recipe("torchtitan").compile_each(container) if compiled else container


def trained(*arguments, **options):
    model, container = build(*arguments, **options)
    train(model, container, range(6))
    return model, container


@pytest.mark.parametrize("case", [case for case in CASES if "fp8" not in case])
@on_two_ranks
def test_a_run_equals_torchs(case):
    name, options, dtype = CASES[case]
    model, container = trained(name, options)
    for optimizer in container:
        assert_ran_on(optimizer)
        assert {state["exp_avg"].dtype for state in optimizer.state.values()} == {dtype}
    if dtype == torch.float32:
        return assert_close(model.parameters(), trained("AdamW", {}, compiled=False)[0].parameters())

    # On a CPU, torch's fused AdamW cannot take bf16 moments beside fp32 weights.
    reference = sharded(network())
    groups = [
        {"params": [p for p in reference.parameters() if p.dim() == dim], "weight_decay": 0.1 * (dim - 1)}
        for dim in (1, 2)
    ]
    stock = torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.95))
    for step in range(6):
        train(reference, stock, [step])
        for state in stock.state.values():
            for key in ("exp_avg", "exp_avg_sq"):
                state[key].copy_(state[key].bfloat16())
    assert_close(model.parameters(), reference.parameters())


@pytest.mark.parametrize("case", CASES)
@on_two_ranks
def test_a_state_dict_before_the_first_step_changes_nothing(case):
    model, container = build(*CASES[case][:2])
    assert "state.0.weight.exp_avg" in container.state_dict()
    train(model, container, range(6))
    assert_equal(model.parameters(), trained(*CASES[case][:2])[0].parameters())


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("case", CASES)
@on_two_ranks
def test_a_resumed_run_equals_an_unbroken_one(case, steps, tmp_path):
    name, options, dtype = CASES[case]
    model, container = build(name, options)
    train(model, container, range(steps))
    dcp.save({"model": model, "optimizer": container}, checkpoint_id=tmp_path)

    model, container = build(name, options, seed=1)
    dcp.load({"model": model, "optimizer": container}, checkpoint_id=tmp_path)
    train(model, container, range(steps, 6))
    assert {state["exp_avg"].dtype for own in container for state in own.state.values()} == {dtype}
    assert_equal(model.parameters(), trained(name, options)[0].parameters())


@on_two_ranks
def test_the_container_itself_can_be_compiled():
    model, container = build("AdamW", {}, compiled=False)
    train(model, co.compile_step(container), range(6))
    assert_close(model.parameters(), trained("AdamW", {}, compiled=False)[0].parameters())
