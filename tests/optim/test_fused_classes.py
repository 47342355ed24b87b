"""FusedAdam and FusedSGD: Transformer Engine's interface, eager and compiled."""

import inspect

import pytest
import torch
from torch import nn

import compiled_optim as co
from tests.support.mid_graph import mid_graph
from tests.support.twins import (
    assert_unchanged,
    clones,
    give_gradients,
    parameters,
    snapshot,
    through_a_file,
    train,
)

NARROW = (torch.float16, torch.bfloat16)


@pytest.fixture(params=["eager", "compile_step", "torch.compile"])
def ready(request):
    def prepare(optimizer):
        if request.param == "torch.compile":
            optimizer.step = torch.compile(optimizer.step, backend="compiled_optim")
        return co.compile_step(optimizer, strict=True) if request.param == "compile_step" else optimizer

    return prepare


def one(dtype=torch.float32):
    return parameters([(4, 3)], dtype)[0]


def described(cls):
    return [
        (p.name, p.kind is p.KEYWORD_ONLY, p.default)
        for p in list(inspect.signature(cls).parameters.values())[1:]
    ]


def test_signatures():
    positional = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "amsgrad": False}
    keywords = {
        **{"bias_correction": True, "adam_w_mode": True, "capturable": False, "master_weights": False},
        **dict.fromkeys(("master_weight_dtype", "exp_avg_dtype", "exp_avg_sq_dtype"), torch.float32),
        **{"use_decoupled_grad": False, "store_param_remainders": False, "set_grad_none": None},
        **{"fused": None, "cautious_weight_decay": False},
        **{"max_grad_norm": None, "skip_nonfinite": False, "norm_group": None},
    }
    assert described(co.FusedAdam) == [(k, k in keywords, v) for k, v in {**positional, **keywords}.items()]
    assert described(co.FusedSGD)[1:] == [
        *[(name, False, 0) for name in ("momentum", "dampening", "weight_decay", "nesterov")],
        *[
            ("wd_after_momentum", True, False),
            ("materialize_master_grads", True, True),
            ("set_grad_none", True, None),
            ("fused", True, None),
            ("cautious_weight_decay", True, False),
            ("max_grad_norm", True, None),
            ("skip_nonfinite", True, False),
            ("norm_group", True, None),
        ],
    ]
    assert list(inspect.signature(co.FusedAdam.step).parameters) == ["self", "closure", "grad_scaler"]
    assert list(co.FusedAdam([one()]).param_groups[0]) == [
        "params",
        "lr",
        "bias_correction",
        "betas",
        "eps",
        "weight_decay",
    ]


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize(("adam_w_mode", "bias_correction"), [(True, True), (False, True), (True, False)])
def test_adam_in_fp64_with_a_count_per_group(adam_w_mode, bias_correction, capturable, ready):
    params = parameters([(4, 3), (5,)])
    options = {"adam_w_mode": adam_w_mode, "bias_correction": bias_correction, "capturable": capturable}
    groups = [{"params": []}, {"params": params}]
    optimizer = ready(co.FusedAdam(groups, 0.125, (0.8, 0.95), 1e-3, 0.1, **options))
    exact = [[param.detach().double(), 0, 0] for param in params]
    for step in range(1, 7):
        give_gradients(params)
        params[1].grad = None if step in (1, 2, 4) else params[1].grad
        optimizer.step()
        assert len(optimizer.state) == 2 and [int(group["step"]) for group in groups] == [step, step]
        for param, values in zip(params, exact, strict=True):
            if param.grad is not None:
                weight, mean, square = values
                grad = param.grad.double() + (0 if adam_w_mode else 0.1 * weight)
                mean, square = 0.8 * mean + 0.2 * grad, 0.95 * square + 0.05 * grad**2
                first, second = (1 - 0.8**step, 1 - 0.95**step) if bias_correction else (1, 1)
                change = mean / first / ((square / second).sqrt() + 1e-3) + (
                    0.1 * weight if adam_w_mode else 0
                )
                values[:] = weight - 0.125 * change, mean, square
    torch.testing.assert_close([p.data for p in params], [v[0].float() for v in exact], rtol=1e-6, atol=1e-6)
    assert list(optimizer.state[params[0]]) == ["exp_avg", "exp_avg_sq"]


@pytest.mark.parametrize(
    "options", [{"dampening": 0.2}, {"nesterov": True}, {"wd_after_momentum": True}], ids=str
)
def test_sgd(options, ready):
    params = parameters([(4, 3), (5,)])
    expected, after = clones(params), options.get("wd_after_momentum")
    optimizer = ready(co.FusedSGD(params, 0.1, 0.9, weight_decay=0.2, **options))
    reference = torch.optim.SGD(expected, 0.1, 0.9, **({} if after else {"weight_decay": 0.2, **options}))
    for _ in range(4):
        give_gradients(params)
        for param, other in zip(params, expected, strict=True):
            other.grad = param.grad
            other.data *= 1 - 0.1 * 0.2 if after else 1
        optimizer.step()
        reference.step()
    torch.testing.assert_close(params, expected)
    torch.testing.assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"])


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float16, {}),
        (torch.float16, {"exp_avg_dtype": torch.float16, "exp_avg_sq_dtype": torch.bfloat16}),
        (torch.float16, {"master_weights": True, "master_weight_dtype": torch.float16}),
        (torch.bfloat16, {"master_weights": True, "capturable": True}),
        (
            torch.bfloat16,
            {"master_weights": True, "store_param_remainders": True, "exp_avg_dtype": torch.uint8},
        ),
        (torch.float32, {"master_weights": True, "exp_avg_sq_dtype": torch.uint8}),
    ],
    ids=str,
)
def test_formats_and_their_checkpoints(dtype, options, ready):
    param = one(dtype)
    unbroken = train(ready(co.FusedAdam([param], 0.01, **options)), range(3))
    wanted = {key: options.get(f"{key}_dtype", torch.float32) for key in ("exp_avg", "exp_avg_sq")}
    if options.get("master_weights") and dtype in NARROW:
        remainder = options.get("store_param_remainders")
        wanted["master_param"] = (
            torch.int16 if remainder else options.get("master_weight_dtype", torch.float32)
        )
    stored = {key: value.dtype for key, value in unbroken.state[param].items() if value.dim()}
    assert stored == {key: torch.float8_e4m3fn if d == torch.uint8 else d for key, d in wanted.items()}

    saved = through_a_file(unbroken.state_dict())
    for key, kept in wanted.items():
        assert saved["state"][0][key].dtype == (torch.int16 if kept == torch.int16 else torch.float32)
        assert torch.equal(saved["state"][0][key], unbroken.get_unscaled_state(param, key))
        assert unbroken.get_unscaled_state(param, key, skip_unscale=True) is unbroken.state[param][key]
        if kept == torch.bfloat16:
            assert unbroken._scales[param][key] == 1
        if kept == torch.float16:
            scaled = unbroken.state[param][key].float() * unbroken._scales[param][key]
            assert torch.equal(scaled, saved["state"][0][key])
    resumed = ready(co.FusedAdam(clones([param]), **options))
    resumed.load_state_dict(saved)
    assert int(resumed.param_groups[0]["step"]) == 3
    assert_unchanged(train(resumed, range(3, 6)), snapshot(train(unbroken, range(3, 6))))


def test_checkpoints_cross_with_torchs_adamw():
    def new(cls, source):
        return cls(clones(source.param_groups[0]["params"]), lr=0.1, weight_decay=0.1)

    stock = train(torch.optim.AdamW(parameters(), lr=0.1, weight_decay=0.1), range(3))
    fused = new(co.FusedAdam, stock)
    fused.load_state_dict(through_a_file(stock.state_dict()))
    back = new(co.AdamW, train(fused, range(3, 5)))
    back.load_state_dict(through_a_file(fused.state_dict()))
    torch.testing.assert_close(snapshot(train(back, range(5, 7))), snapshot(train(stock, range(3, 7))))


@pytest.mark.parametrize(
    ("key", "dtype", "error", "message"),
    [
        ("master_param", torch.int16, NotImplementedError, "store_param_remainders"),
        ("exp_avg", torch.uint8, RuntimeError, "legacy plain uint8"),
    ],
)
def test_checkpoints_in_another_encoding_are_refused(key, dtype, error, message):
    optimizer = train(co.FusedAdam([one(torch.bfloat16)], master_weights=True), range(1))
    saved, before = through_a_file(optimizer.state_dict()), snapshot(optimizer)
    saved["state"][0][key] = torch.zeros(4, 3, dtype=dtype)
    with pytest.raises(error, match=message):
        optimizer.load_state_dict(saved)
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize(
    "options", [{}, {"store_param_remainders": True}, {"master_weight_dtype": torch.float16}], ids=str
)
def test_state_can_be_made_and_set_without_a_step(options):
    param, value = one(torch.bfloat16), torch.rand(4, 3) + 1
    optimizer = co.FusedAdam([param], 0.0, master_weights=True, exp_avg_sq_dtype=torch.uint8, **options)
    optimizer.initialize_state(param)
    assert (
        "step" not in optimizer.param_groups[0] and not optimizer.get_unscaled_state(param, "exp_avg").any()
    )
    for key in ("exp_avg", "exp_avg_sq", "master_param"):
        optimizer.set_scaled_state(param, key, value)
    assert torch.equal(optimizer.get_unscaled_state(param, "exp_avg"), value)
    torch.testing.assert_close(optimizer.get_unscaled_state(param, "exp_avg_sq"), value, rtol=0.13, atol=0)
    master = optimizer.get_unscaled_state(param, "master_param").clone()
    torch.testing.assert_close(param.float(), value, rtol=2**-8, atol=0)
    assert torch.equal(train(optimizer, range(1)).get_unscaled_state(param, "master_param"), master)
    with pytest.raises(ValueError, match=r"exp_avg must be a float tensor of shape \(4, 3\)"):
        optimizer.set_scaled_state(param, "exp_avg", torch.ones(2))
    with pytest.raises(TypeError):
        optimizer._scales[param]["exp_avg_sq"] = torch.ones(())


@pytest.mark.parametrize("value", [0.0, 1.0, 2.0, 0.3, 40000.0])
def test_a_true_master_beside_remainders_sets_the_weight(value):
    param = one(torch.bfloat16)
    optimizer = co.FusedAdam([param], master_weights=True, store_param_remainders=True)
    optimizer.set_scaled_state(param, "master_param", torch.full((4, 3), value))
    assert torch.equal(param, torch.full_like(param, value))


def test_a_remainder_cast_to_fp32_is_refused():
    param = one(torch.bfloat16)
    optimizer = train(co.FusedAdam([param], master_weights=True, store_param_remainders=True), range(1))
    before, remainder = snapshot(optimizer), optimizer.get_unscaled_state(param, "master_param").clone()
    with pytest.raises(ValueError, match="looks like a remainder"):
        optimizer.set_scaled_state(param, "master_param", remainder.float())
    assert_unchanged(optimizer, before)
    optimizer.set_scaled_state(param, "master_param", remainder.double())
    assert torch.equal(param, remainder.bfloat16())


def test_decoupled_gradients_in_fp32(ready):
    param, twin = one(torch.bfloat16), one(torch.float32)
    twin.data.copy_(param)
    optimizer = ready(co.FusedAdam([param], 0.1, master_weights=True, use_decoupled_grad=True))
    reference = torch.optim.Adam([twin], 0.1)
    optimizer.zero_grad(set_to_none=False)
    assert not hasattr(param, "decoupled_grad")
    for _ in range(3):
        param.grad, twin.grad = torch.ones_like(param), torch.randn_like(twin)
        param.decoupled_grad = twin.grad.clone()
        optimizer.step()
        reference.step()
    torch.testing.assert_close(optimizer.state[param]["master_param"], twin.data)
    optimizer.zero_grad(set_to_none=False)
    assert not param.decoupled_grad.any()
    optimizer.zero_grad()
    assert param.decoupled_grad is None and param.grad.all()


@pytest.mark.parametrize("cls", [co.FusedAdam, co.FusedSGD])
def test_zero_grad(cls):
    give_gradients([param := one()])
    cls([param], 0.1).zero_grad(set_to_none=False)
    with pytest.warns(DeprecationWarning, match="set_grad_none"):
        keeping = cls([param], 0.1, set_grad_none=False)
    keeping.zero_grad()
    with pytest.raises(ValueError, match="set_grad_none=False"):
        keeping.zero_grad(set_to_none=True)
    assert not param.grad.any()
    cls([param], 0.1).zero_grad()
    assert param.grad is None


@pytest.mark.parametrize(
    "how", ["argument", "argument after unscale_", "torch's scaler", "replay", "one graph"]
)
def test_a_scaler_unscales_once_and_an_overflow_is_no_step(how):
    param = one()
    (twin,), scaler = (
        clones([param]),
        torch.amp.GradScaler("cpu") if how == "torch's scaler" else co.GradScaler(),
    )
    optimizer, reference = (
        co.FusedAdam([param], 0.125, eps=1.0, capturable=True),
        co.FusedAdam([twin], 0.125, eps=1.0),
    )
    give_gradients([param])
    replay = co.capture(optimizer, scaler) if how == "replay" else None
    whole = how == "one graph" and co.compile_train_step(
        lambda x: (param * x).sum(), optimizer, scaler=scaler
    )
    for factor in (1.0, float("inf"), 2.0):
        optimizer.zero_grad()
        twin.grad = torch.full_like(twin, factor)
        if factor < 3:
            reference.step()
        if how == "one graph":
            whole(twin.grad)
            continue
        scaler.scale((param * twin.grad).sum()).backward()
        if "unscale_" in how:
            scaler.unscale_(optimizer)
        replay() if replay else optimizer.step(grad_scaler=scaler)
        scaler.update()
    torch.testing.assert_close(param, twin)
    assert int(optimizer.param_groups[0]["step"]) == 2 and scaler.get_scale() == 2**15


@pytest.mark.parametrize("capturable", [False, True])
def test_inside_a_compiled_function(capturable):
    param = one()
    optimizer, reference = (
        co.FusedAdam([p], 0.125, capturable=capturable) for p in (param, *clones([param]))
    )
    step = torch.compile(mid_graph(optimizer), backend="aot_eager", fullgraph=capturable)
    for index in range(12):
        torch.manual_seed(index)
        give_gradients([param])
        step()
    torch.testing.assert_close(snapshot(optimizer), snapshot(train(reference, range(12))))
    assert int(optimizer.param_groups[0]["step"]) == 12


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda p: co.FusedAdam(p, amsgrad=True), RuntimeError, "AMSGrad"),
        (lambda p: co.FusedAdam(p, exp_avg_dtype=torch.int8), NotImplementedError, "exp_avg_dtype"),
        (lambda p: co.FusedAdam(p, exp_avg_sq_dtype=torch.int8), NotImplementedError, "exp_avg_sq_dtype"),
        (
            lambda p: co.FusedAdam(p, master_weights=True, master_weight_dtype=torch.bfloat16),
            NotImplementedError,
            "master_weight_dtype",
        ),
        (lambda p: co.FusedSGD(p), ValueError, "required optimization parameter lr"),
        (lambda p: co.FusedSGD(p, -1), ValueError, "Invalid learning rate"),
        (lambda p: co.FusedSGD(p, 1, nesterov=True), ValueError, "Nesterov"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make([one()])


@pytest.mark.parametrize("dtype", [torch.float64, torch.int32], ids=str)
def test_other_weights_are_refused_before_anything_changes(dtype, ready):
    params = [one(), nn.Parameter(torch.ones(3, dtype=dtype), requires_grad=dtype.is_floating_point)]
    give_gradients(param for param in params if param.requires_grad)
    optimizer = ready(co.FusedAdam(params))
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"torch\.float32, torch\.float16, and torch\.bfloat16"):
        optimizer.step()
    assert_unchanged(optimizer, before)
    assert "step" not in optimizer.param_groups[0]


def rounded_as_in_transformer_engine(value, dtype):
    """To nearest, after a scale that puts the largest magnitude at a fixed value."""
    scale = value.abs().max() / {torch.float16: 32752, torch.float8_e4m3fn: 448}[dtype]
    return (value / scale).to(dtype).float() * scale


@pytest.mark.parametrize(
    ("option", "dtype"), [("exp_avg_dtype", torch.float8_e4m3fn), ("master_weight_dtype", torch.float16)]
)
def test_our_rounding_costs_little_more_than_transformer_engines(option, dtype):
    """The settings of its own tests of these formats. docs/verified.md quotes the errors."""
    param = (torch.randn(1 << 16) * 0.023).bfloat16()
    exact, theirs = param.float(), param.float()
    optimizer = co.FusedAdam(
        [param], 1.0, (0.1, 0.25), master_weights=True, use_decoupled_grad=True, **{option: dtype}
    )
    reference = torch.optim.Adam([exact, theirs], 1.0, (0.1, 0.25))
    for _ in range(14):
        param.decoupled_grad = exact.grad = theirs.grad = torch.rand_like(exact)
        optimizer.step()
        reference.step()
        narrow = reference.state[theirs]["exp_avg"] if option == "exp_avg_dtype" else theirs
        narrow.copy_(rounded_as_in_transformer_engine(narrow, dtype))
    errors = [rms(master - exact) for master in (optimizer.get_unscaled_state(param, "master_param"), theirs)]
    print(errors)
    # Stochastic rounding has twice the variance of rounding to nearest.
    assert errors[0] < 2**0.5 * errors[1]


def test_sgd_in_fp16_is_closer_to_fp64_than_torchs():
    start = torch.rand(1 << 16).half()
    ours, torchs, exact = start.clone(), start.clone(), start.double()
    optimizers = co.FusedSGD([ours], 0.25, 0.125), torch.optim.SGD([torchs, exact], 0.25, 0.125)
    for _ in range(7):
        ours.grad = torchs.grad = torch.rand_like(start)
        exact.grad = ours.grad.double()
        for optimizer in optimizers:
            optimizer.step()
    print(errors := [rms(weight - exact) for weight in (ours, torchs)])
    assert errors[0] < errors[1]


def rms(tensor):
    return tensor.square().mean().sqrt().item()
