"""Storage formats through torchair."""

import pytest
import torch
import torchair

import compiled_optim as co
from compiled_optim.targets.ascend import bridge, fused_op
from tests.ascend.cases.checks import assert_safe, counts
from tests.support.configurations import FORMAT_CASES, FORMATS, FP8, build
from tests.support.overwriting import assert_a_write_is_honoured
from tests.support.slow import slowly
from tests.support.twins import assert_unchanged, give_gradients, parameters, snapshot, train


def adamw(form, target, device, shapes=((50, 7),), **more):
    dtype, options = FORMATS[form]
    torch.manual_seed(0)
    return build("AdamW", parameters(shapes, dtype, device), target, **options, **more)


@pytest.mark.parametrize("form", FORMAT_CASES)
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


@pytest.mark.parametrize(
    ("name", "dtype"), [("AdamW", torch.bfloat16), ("FusedAdam", torch.float16)], ids=str
)
def test_an_fp32_master_takes_seven_nodes_in_a_graph(name, dtype, device, engine, monkeypatch):
    monkeypatch.setattr(fused_op, "suits", lambda bucket: False)
    optimizer = train(
        build(name, parameters([(3, 4)] * 8, dtype, device), "ascend", master_weights=True), range(1)
    )
    before = len(engine.runs)
    optimizer.step()
    assert counts(engine.runs[before:]) == {
        "ApplyAdamW": 8,
        "Cast": 32,
        "Equal": 8,
        "SelectV2": 8,
        "Unpack": 1,
    }


def test_a_master_keeps_the_fused_op_in_a_step_that_is_clipped_and_may_be_skipped(device, engine):
    optimizer = adamw("master", "ascend", device, capturable=True, max_grad_norm=1.0)
    scaler = co.GradScaler(init_scale=1.0)
    scaler.scale(torch.ones((), device=device))
    give_gradients(params := optimizer.param_groups[0]["params"])
    replay = co.capture(optimizer, scaler)
    assert_a_write_is_honoured(optimizer, lambda: (replay(), scaler.update()))
    assert "grad_factor, skip" in co.explain(optimizer).buckets[0].kind
    assert counts(engine.runs[-1:])["ApplyAdamW"] == 1
    assert_safe(engine.runs)
    optimizer.param_groups[0]["lr"], params[0].grad[0], before = 0.1, torch.inf, snapshot(optimizer)
    replay()
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize(
    ("name", "options", "route"),
    [
        ("AdamW", {}, "ApplyAdamWV2 after 1 GE graph call"),
        ("AdamW", {"maximize": True}, "1 GE graph call"),
        ("Lamb", {}, "2 stages, 1 GE graph call"),
        slowly("FusedAdam", {}, "ApplyAdamWV2 after 1 GE graph call"),
        slowly("SGD", {}, "1 GE graph call"),
        slowly("AdamW", {"state_dtype": "int8"}, "1 GE graph call"),
    ],
    ids=str,
)
def test_a_write_through_data_is_honoured(name, options, route, device, engine):
    params = parameters([(6, 8)] * 2, torch.bfloat16, device)
    optimizer = build(name, params, "ascend", master_weights=True, **options)
    assert_a_write_is_honoured(optimizer, optimizer.step)
    assert co.explain(optimizer).buckets[0].route == route
    assert_safe(engine.runs)


@pytest.mark.parametrize("is_inside_a_function", [False, slowly(True)])
def test_a_write_through_data_is_honoured_in_torchairs_backend(is_inside_a_function, device, engine):
    optimizer = adamw("master", None, device)
    backend = torchair.get_npu_backend(compiler_config=co.install_ascend_passes(torchair.CompilerConfig()))
    step = (lambda: optimizer.step()) if is_inside_a_function else optimizer.step
    assert_a_write_is_honoured(optimizer, torch.compile(step, backend=backend, dynamic=False))
    assert_safe(engine.runs)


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
