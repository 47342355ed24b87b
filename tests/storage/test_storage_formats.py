"""What holds in every storage format: agreement between targets, resuming, skipping, and new weights."""

import copy

import pytest
import torch
from torch import nn

import compiled_optim as co
from tests.support.configurations import FORMATS, FP8, WITH_A_RULE, build
from tests.support.overwriting import assert_a_write_is_honoured
from tests.support.slow import slow_if, slowly
from tests.support.twins import (
    CountingBackend,
    assert_unchanged,
    clones,
    give_gradients,
    parameters,
    snapshot,
    through_a_file,
    train,
)

pytestmark = pytest.mark.usefixtures("few_slots")
every_format = pytest.mark.parametrize("form", FORMATS)
SHAPES = [(70, 41), (33,), (), (0, 3)]


def adamw(form, target="cpu", params=None, shapes=SHAPES, **more):
    dtype, options = FORMATS[form]
    torch.manual_seed(0)
    return build("AdamW", params or parameters(shapes, dtype), target, **options, **more)


def weights(optimizer):
    return optimizer.param_groups[0]["params"]


def flat_weights(optimizer):
    return torch.cat([param.detach().float().flatten() for param in weights(optimizer)])


def raw_state(optimizer):
    """The stored bits, which `state_dict` would decode."""
    states = [optimizer.state[param] for param in weights(optimizer)]
    return [{k: v.flatten().view(torch.uint8).tolist() for k, v in state.items()} for state in states]


def assert_nearly_all_equal(actual, expected):
    """Only an element that lands within fp32 rounding of a boundary may go the other way."""
    actual, expected = flat_weights(actual), flat_weights(expected)
    assert (actual != expected).float().mean() < 0.01
    torch.testing.assert_close(actual, expected, rtol=2**-6, atol=2e-3)


@every_format
def test_it_follows_fp32_adamw(form):
    optimizer = adamw(form)
    exact = torch.optim.AdamW([p.detach().float().requires_grad_() for p in weights(optimizer)], lr=0.01)
    start = flat_weights(exact)
    for _ in range(30):
        for param, wide in zip(weights(optimizer), weights(exact), strict=True):
            param.grad = torch.randn_like(param) + 1
            wide.grad = param.grad.float()
        optimizer.step()
        exact.step()
    moved, error = flat_weights(exact) - start, flat_weights(optimizer) - flat_weights(exact)
    assert error.norm() / moved.norm() < (0.15 if "bytes" in form or "stochastic" in form else 0.012)
    assert error.mean().abs() / moved.abs().mean() < 0.01


@every_format
def test_compiled_equals_eager(form):
    assert_nearly_all_equal(train(adamw(form, "cpu"), range(5)), train(adamw(form, None), range(5)))


@pytest.mark.parametrize(
    "form", [slow_if(form not in ("master", "8_bytes", "stochastic_int8"), form) for form in FORMATS]
)
def test_inductor_equals_eager(form):
    assert_nearly_all_equal(train(adamw(form, "inductor"), range(5)), train(adamw(form, None), range(5)))


@pytest.mark.parametrize("form", ["master", slowly("8_bytes")])
def test_as_plain_ops_through_inductor(form):
    optimizer, eager = (train(adamw(form, None, shapes=SHAPES[:1], lr=1e-3), range(1)) for _ in range(2))
    step = torch.compile(optimizer.step, backend=CountingBackend("inductor"), fullgraph=True)
    for index in range(1, 12):
        torch.manual_seed(index)
        give_gradients(weights(optimizer))
        step()
    assert_nearly_all_equal(optimizer, train(eager, range(1, 12)))


@every_format
@pytest.mark.parametrize("target", [None, "cpu"], ids=["eager", "compiled"])
def test_a_resumed_run_is_bit_equal(form, target):
    unbroken = train(adamw(form, target), range(5))
    resumed = adamw(form, target, [nn.Parameter(torch.zeros_like(param)) for param in weights(unbroken)])
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    assert raw_state(resumed) == raw_state(unbroken)
    with torch.no_grad():  # The weights may be loaded after the optimizer.
        torch._foreach_copy_(weights(resumed), weights(unbroken))
    assert_unchanged(train(resumed, range(5, 10)), snapshot(train(unbroken, range(5, 10))))


@every_format
def test_a_checkpoint_without_scales_or_masters_loads(form):
    unbroken = train(adamw(form), range(5))
    saved = through_a_file(unbroken.state_dict())
    for state in saved["state"].values():
        for key in [key for key in state if "scale" in key or "master" in key]:
            del state[key]
    resumed = adamw(form, params=clones(weights(unbroken)))
    resumed.load_state_dict(saved)
    assert all("master_param" not in state for state in resumed.state.values())
    for optimizer in (resumed, unbroken):
        train(optimizer, range(5, 7))
    torch.testing.assert_close(flat_weights(resumed), flat_weights(unbroken), rtol=2**-7, atol=2e-4)


@pytest.mark.parametrize("form", [form for form in FORMATS if form not in ("remainder", "8_bytes")])
@pytest.mark.parametrize("compiled", [False, True])
def test_torchs_class_reads_true_values_and_never_gets_a_master(form, compiled):
    ours = train(adamw(form), range(3))
    stock = torch.optim.AdamW([param.detach().float().requires_grad_() for param in weights(ours)])
    (co.compile_step(stock) if compiled else stock).load_state_dict(through_a_file(ours.state_dict()))
    start = flat_weights(ours)
    for param, wide in zip(weights(ours), weights(stock), strict=True):
        param.grad = torch.ones_like(param)
        wide.grad = param.grad.float()
    ours.step()
    stock.step()
    torch.testing.assert_close(flat_weights(ours), flat_weights(stock), rtol=2**-7, atol=1e-4)
    assert (flat_weights(stock) - start).abs().median() > 2e-3


def test_stock_fp16_and_our_fp32_have_no_master():
    stock = co.compile_step(torch.optim.AdamW(parameters(dtype=torch.float16)))
    ours = build("AdamW", parameters(), "cpu", master_weights=True)
    for optimizer, dtype in ((stock, torch.float16), (ours, torch.float32)):
        state = train(optimizer, range(1)).state[weights(optimizer)[0]]
        assert list(state) == ["step", "exp_avg", "exp_avg_sq"] and state["exp_avg"].dtype == dtype


@pytest.mark.parametrize(
    ("old", "new"), [("master", "8_bytes"), ("6_bytes", "master"), ("master", "remainder")]
)
def test_a_checkpoint_converts_to_the_format_that_was_asked_for(old, new):
    source = train(adamw(old), range(3))
    params = clones(weights(source))
    converted = adamw(new, params=params, **({"state_dtype": torch.float32} if new == "master" else {}))
    converted.load_state_dict(through_a_file(source.state_dict()))
    for optimizer in (converted, source):
        train(optimizer, range(3, 4))
    assert converted.state[params[0]]["exp_avg"].dtype == FORMATS[new][1].get("state_dtype", torch.float32)
    torch.testing.assert_close(flat_weights(converted), flat_weights(source), rtol=2**-6, atol=2e-3)


@every_format
@pytest.mark.parametrize("target", [None, "cpu"], ids=["eager", "compiled"])
@pytest.mark.parametrize("through_data", [False, True])
def test_new_weights_are_not_undone(form, target, through_data):
    optimizer = train(adamw(form, target), range(3))
    for param in weights(optimizer):
        new = torch.randn_like(param) * torch.randint_like(param, 2)  # Half are zeros.
        (param.data if through_data else param.detach()).copy_(new)
    loaded, optimizer.param_groups[0]["lr"] = flat_weights(optimizer), 0.0
    assert torch.equal(flat_weights(train(optimizer, range(1))), loaded)


@pytest.mark.parametrize(
    ("name", "target", "is_captured"),
    [
        *(("AdamW", target, False) for target in ("eager", "cpu", "inductor")),
        ("AdamW", "cpu", True),
        ("Lamb", "eager", False),
        ("Lamb", "cpu", False),
    ],
)
def test_a_write_through_data_leaves_the_other_masters_exact(name, target, is_captured):
    give_gradients(params := parameters([(6, 8)], torch.bfloat16))
    optimizer = build(name, params, target, master_weights=True, capturable=is_captured)
    assert_a_write_is_honoured(optimizer, co.capture(optimizer) if is_captured else optimizer.step)


@every_format
@pytest.mark.parametrize("target", ["eager", "cpu"])
def test_a_captured_step_is_the_same_and_an_overflow_changes_no_bit(form, target):
    optimizer, plain = adamw(form, target, capturable=True), adamw(form, target)
    scaler = co.GradScaler(init_scale=1.0, use_dynamic_loss_scaling=False)
    scaler.scale(torch.ones(()))
    give_gradients(weights(optimizer))
    replay = co.capture(optimizer, scaler)
    for step in range(4):
        torch.manual_seed(step)
        give_gradients(weights(optimizer))
        replay()
        scaler.update()
        before = flat_weights(optimizer), raw_state(optimizer)
        weights(optimizer)[1].grad[0] = float("inf")
        replay()
        scaler.update()
        assert torch.equal(flat_weights(optimizer), before[0]) and raw_state(optimizer) == before[1]
    assert_unchanged(optimizer, snapshot(train(plain, range(4))))


@every_format
def test_one_nan_stays_in_its_element(form):
    optimizer = train(adamw(form, shapes=[(65,)]), range(2))
    (param,) = weights(optimizer)
    param.grad[:2] = torch.tensor([float("nan"), float("inf")])
    optimizer.step()
    train(optimizer, range(2))
    assert param[:2].isnan().all() and param[2:].abs().max() < 5


@pytest.mark.parametrize("form", ["master", "8_bytes"])
@pytest.mark.parametrize("layout", ["gaps", "channels_last", "listed twice"])
@pytest.mark.filterwarnings(
    "ignore:optimizer contains a parameter group with duplicate", "ignore::compiled_optim.FallbackWarning"
)
def test_unusual_layouts(form, layout):
    def run(values, times):
        param, (_, options) = nn.Parameter(values), FORMATS[form]
        optimizer = co.compile_step(co.AdamW([param] * times, lr=0.1, **options))
        for _ in range(4 // times):
            param.grad = torch.ones(values.shape, dtype=values.dtype)
            optimizer.step()
        return param

    values = torch.randn(2, 3, 4, 10).bfloat16()[..., ::2]
    values = values if layout == "gaps" else values.contiguous(memory_format=torch.channels_last)
    # Rounding noise goes by position in memory, so the plain run has its elements in that order.
    order = (0, 1, 2, 3) if layout == "gaps" else (0, 2, 3, 1)
    expected = run(values.permute(order).clone(memory_format=torch.contiguous_format), 1)
    error = run(values, 2 if layout == "listed twice" else 1).permute(order).float() - expected.float()
    if (form, layout) == ("8_bytes", "listed twice"):  # Each listing has its own noise. A lost step is 0.1.
        assert error.mean().abs() < 0.01 and error.abs().max() < 0.1
    else:
        assert not error.any()


# Their state is of the same kinds as other rules'.
ALIKE = ("Adam", "Adadelta", "Adagrad", "Adamax", "AdEMAMix", "Lars", "Lion", "RAdam")


@pytest.mark.parametrize(
    "name", [slow_if(name in ALIKE, name) for name in WITH_A_RULE if not name.startswith("Fused")]
)
def test_every_rule_takes_the_keywords(name):
    def run(dtype, **options):
        torch.manual_seed(0)
        param = nn.Parameter(torch.randn(4000).bfloat16().to(dtype) / 64)
        start, optimizer = param.detach().float().clone(), build(name, [param], "cpu", **options)
        for _ in range(8):
            param.grad = (torch.rand(4000) + 0.5).bfloat16().to(dtype)
            optimizer.step()
        return (param.detach().float() - start).mean()

    torch.testing.assert_close(
        run(torch.bfloat16, **FORMATS["6_bytes"][1]), run(torch.float32), rtol=0.03, atol=0
    )


@pytest.mark.parametrize(
    ("form", "size"), [("master", 16), ("remainder", 10), ("8_bytes", 8), ("6_bytes", 6)]
)
def test_bytes_per_parameter(form, size):
    optimizer = train(adamw(form, shapes=[(1000,)]), range(1))
    (param,) = weights(optimizer)
    tensors = [param, param.grad, *optimizer.state[param].values()]
    assert sum(tensor.untyped_storage().nbytes() for tensor in tensors) // 1000 == size


def test_a_model_that_is_cast_gains_and_loses_its_master():
    model = nn.Linear(3, 2)
    optimizer = train(build("AdamW", model.parameters(), "cpu"), range(2))
    for dtype, has_master in [(torch.float16, True), (torch.float32, False), (torch.bfloat16, False)]:
        optimizer.zero_grad()
        before = copy.deepcopy(model.to(dtype)).weight
        state = train(optimizer, range(2)).state[model.weight]
        assert ("master_param" in state) == has_master and state["exp_avg"].dtype == torch.float32
        assert 0 < (model.weight - before).abs().max() < 0.03


@pytest.mark.parametrize("how", ["folded", "unscale_", "one graph"])
def test_fp16_trains_under_the_scaler_with_clipping(how):
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
    exact = copy.deepcopy(model.half()).float()
    optimizer = co.compile_step(
        co.AdamW(model.parameters(), lr=0.01), max_grad_norm=None if how == "unscale_" else 0.1
    )
    reference, scaler = torch.optim.AdamW(exact.parameters(), lr=0.01), co.GradScaler(init_scale=2.0**20)
    x = torch.randn(32, 4).half()

    def loss_of(net):
        return (net(x.to(net[0].weight.dtype)).float() - x.float().sum(1, keepdim=True)).square().mean()

    whole = co.compile_train_step(lambda: loss_of(model), optimizer, scaler=scaler)
    for _ in range(40):
        if how == "one graph":
            whole()
            continue
        optimizer.zero_grad()
        scaler.scale(loss_of(model)).backward()
        if how == "unscale_":
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.minimize(optimizer)
    taken = int(optimizer.state[model[0].weight]["step"])
    assert 30 < taken < 40
    for _ in range(taken):
        reference.zero_grad()
        loss_of(exact).backward()
        nn.utils.clip_grad_norm_(exact.parameters(), 0.1)
        reference.step()
    torch.testing.assert_close(loss_of(model), loss_of(exact), rtol=0.02, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state_dtype": torch.int16}, "state_dtype must be one of"),
        ({"master_weights": "yes"}, "master_weights must be one of"),
        ({"state_dtype": FP8, "differentiable": True}, "state_dtype cannot be combined with differentiable"),
    ],
)
def test_bad_keywords(options, message):
    with pytest.raises(ValueError, match=message):
        co.AdamW(parameters(), **options)
    optimizer = co.AdamW(parameters())
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": parameters(), **options})
    assert len(optimizer.param_groups) == 1


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_takes_two_steps_from_the_start():
    give_gradients([param := parameters([(5,)], torch.float16)[0]])
    (twin,) = clones([param])
    twin.grad = param.grad
    twice, once = co.AdamW([param, param]), co.AdamW([twin])
    for optimizer in (twice, once, once):
        optimizer.step()
    torch.testing.assert_close(twice.state[param], once.state[twin], rtol=0, atol=0)
