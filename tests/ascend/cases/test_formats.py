"""Storage formats through torchair."""

import pytest
import torch

import compiled_optim as co
from compiled_optim.targets.ascend import bridge, fused_op
from tests.ascend.cases.checks import assert_safe, counts
from tests.support.configurations import FORMATS, FP8, build
from tests.support.twins import assert_unchanged, give_gradients, parameters, snapshot, train


def adamw(form, target, device, shapes=((50, 7),), **more):
    dtype, options = FORMATS[form]
    torch.manual_seed(0)
    return build("AdamW", parameters(shapes, dtype, device), target, **options, **more)


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_lowers_and_equals_eager(form, device, engine, monkeypatch):
    monkeypatch.setattr(fused_op, "suits", lambda bucket: False)  # That route is in test_floor.py.
    if device == "cpu":
        monkeypatch.setattr(bridge, "has_fp8", lambda device: True)
    elif FORMATS[form][1].get("state_dtype") == FP8 and not bridge.has_fp8(torch.device(device)):
        pytest.skip("needs an Ascend 950")
    # Rows are regrouped by size, and each must still get its own scale.
    shapes = [(50, 7), (9,), (350,)]
    runs = [train(adamw(form, target, device, shapes), range(4)) for target in ("ascend", "eager")]
    actual, expected = (torch.cat([p.flatten() for p in snapshot(run)[0]]).float() for run in runs)
    assert (actual != expected).float().mean() < 0.02
    torch.testing.assert_close(actual, expected, rtol=2**-7, atol=1e-3)
    scales = [[v for state in run.state.values() for k, v in state.items() if "scale" in k] for run in runs]
    assert scales[0] == scales[1]
    assert_safe(engine.graphs)


@pytest.mark.parametrize("name", ["AdamW", "FusedAdam"])
def test_bf16_with_an_fp32_master_takes_three_nodes_in_a_graph(name, device, engine, monkeypatch):
    monkeypatch.setattr(fused_op, "suits", lambda bucket: False)
    optimizer = train(
        build(name, parameters([(3, 4)] * 8, torch.bfloat16, device), "ascend", master_weights=True), range(1)
    )
    before = len(engine.runs)
    optimizer.step()
    assert counts(engine.runs[before:]) == {"ApplyAdamW": 8, "Cast": 16, "Unpack": 1}


@pytest.mark.parametrize("how", ["copy_", "replaced data", "data.copy_"])
def test_new_weights_are_not_undone(how, device):
    optimizer = train(adamw("master", "ascend", device), range(2))
    (param,) = optimizer.param_groups[0]["params"]
    new, optimizer.param_groups[0]["lr"] = torch.randn_like(param), 0.0
    if how == "replaced data":
        param.data = new.clone()
    else:
        (param.detach() if how == "copy_" else param.data).copy_(new)
    if how == "data.copy_":
        optimizer.refresh_masters()
    optimizer.step()
    assert torch.equal(param, new)


@pytest.mark.stand_in
def test_fp8_is_refused_before_the_950(device):
    optimizer = adamw("6_bytes", "ascend", device)
    give_gradients(optimizer.param_groups[0]["params"])
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="fp8 state needs an Ascend 950"):
        optimizer.step()
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("NAdam", {}),
        ("AdamW", {"master_weights": True}),
        ("AdamW", {"stochastic_rounding": True, "state_dtype": torch.float16}),
    ],
    ids=str,
)
def test_in_the_whole_training_graph(name, options, device, engine):
    def run(target):
        torch.manual_seed(0)
        (param,) = parameters([(40,)], torch.bfloat16 if options else torch.float32, device)
        optimizer = build(name, [param], target, capturable=True, **options)
        step = co.compile_train_step(lambda x: (param.float() * x).sum(), optimizer)
        for _ in range(4):
            step(torch.randn(40).bfloat16().float().to(device))
        return param

    torch.testing.assert_close(run("ascend"), run("eager"))
    assert_safe(engine.graphs)


@pytest.mark.parametrize("options", [{"master_weights": "remainder"}, {"stochastic_rounding": True}], ids=str)
def test_small_updates_have_eagers_bits_on_a_chip_that_divides_integers_in_fp32(options, device):
    """The lr is a power of two and the update a sign, so no float rounds differently."""
    runs = []
    for target in ("ascend", "eager"):
        torch.manual_seed(0)
        params = parameters([(20_000,)], torch.bfloat16, device)
        optimizer = build("Lion", params, target, lr=2.0**-17, betas=(0.5, 0.5), **options)
        runs.append(snapshot(train(optimizer, range(20))))
    torch.testing.assert_close(*runs, rtol=0, atol=0)
