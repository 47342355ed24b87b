"""No precision option stalls training, and without one the rounding is the original's."""

import copy

import pytest
import torch

import compiled_optim as co


def stepped(optimizer, grad, steps=1):
    for _ in range(steps):
        optimizer.param_groups[0]["params"][0].grad = grad
        optimizer.step()
    return next(iter(optimizer.state.values()))


@pytest.mark.parametrize(
    ("name", "key", "options"),
    [("Adam", "exp_avg_sq", {}), ("Adamax", "exp_inf", {}), ("RMSprop", "square_avg", {"alpha": 0.999})],
)
def test_a_bf16_second_moment_decays(name, key, options):
    optimizer = getattr(co, name)([torch.zeros(512)], state_dtype="bfloat16", **options)
    first = stepped(optimizer, torch.full((512,), 30.0))[key].float().mean()
    last = stepped(optimizer, torch.zeros(512), 100)[key].float().mean()
    assert last / first == pytest.approx(0.999**100, rel=0.01)


@pytest.mark.parametrize(
    ("dtype", "build"),
    [(torch.bfloat16, co.Adam), (torch.float32, lambda p: co.FusedAdam(p, exp_avg_sq_dtype=torch.bfloat16))],
)
def test_without_our_keywords_it_rounds_to_nearest(dtype, build):
    optimizer = build([torch.zeros(512, dtype=dtype)])
    assert len(stepped(optimizer, torch.full((512,), 30.0, dtype=dtype), 3)["exp_avg_sq"].unique()) == 1


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"master_weights": True}),
        (torch.bfloat16, {"stochastic_rounding": True}),
        (torch.float16, {}),
    ],
    ids=str,
)
def test_adafactor_with_a_precision_option_moves_as_far_as_in_fp32(dtype, options):
    start, grad = torch.randn(64, 64).to(dtype), (torch.randn(64, 64) * 1e-4).to(dtype)
    narrow, wide = start.clone(), start.float()
    state = stepped(co.Adafactor([narrow], lr=0.1, **options), grad)
    stepped(torch.optim.Adafactor([wide], lr=0.1), grad.float())
    moved = state.get("master_param", narrow).float() - start
    assert moved.norm() / (wide - start).norm() == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("how", ["load", "stock load", "copy"])
def test_state_is_widened_by_a_cast_that_follows_a_resume(how):
    def build():
        cls = torch.optim.AdamW if how == "stock load" else co.AdamW
        return co.compile_step(cls([torch.nn.Parameter(torch.ones(8).bfloat16())], fused=True), "eager")

    stepped(first := build(), torch.ones(8).bfloat16())
    resumed = copy.deepcopy(first) if how == "copy" else build()
    if how != "copy":
        resumed.load_state_dict(copy.deepcopy(first.state_dict()))
    torch.nn.ParameterList(resumed.param_groups[0]["params"]).float()
    assert stepped(resumed, torch.ones(8))["exp_avg_sq"].dtype == torch.float32
