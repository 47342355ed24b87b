"""The numerical promises of masters, narrow moments and stochastic rounding."""

import copy
import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import compiled_optim as co
from compiled_optim.ir.kernel import KernelKey, positions
from compiled_optim.storage import masters
from compiled_optim.storage.noise import LINEAR_BITS, Noise
from compiled_optim.storage.rounding import round_stochastically
from compiled_optim.targets.base import Bucket
from compiled_optim.targets.cpu import target as cpu
from tests.support.configurations import FORMATS, FP8, build

eager_and_compiled = pytest.mark.parametrize("target", [None, "cpu"], ids=["eager", "compiled"])


def constant_run(value, gradient, steps, size=4, dtype=torch.float16, name="Adam", target="cpu", **options):
    param = nn.Parameter(torch.full((size,), value, dtype=dtype))
    param.grad, optimizer = torch.full_like(param, gradient), build(name, [param], target, **options)
    for _ in range(steps):
        optimizer.step()
    return param, optimizer


def noise_at(step, seed=0, size=1 << 18):
    scalars = (torch.tensor(float(value), dtype=torch.float64) for value in (step, seed))
    return Noise(*scalars, positions(torch.empty(size)))


@eager_and_compiled
def test_fp16_survives_small_gradients_and_adds_up_small_updates(target):
    param, _ = constant_run(0.5, 1e-3, 1, target=target, lr=1e-3)
    torch.testing.assert_close(param.data, torch.full_like(param, 0.499))
    param, optimizer = constant_run(1.0, 1.0, 50, target=target, lr=1e-4)
    state = optimizer.state[param]
    assert {value.dtype for value in state.values()} == {torch.float32}
    torch.testing.assert_close(state["master_param"], torch.full((4,), 0.995), rtol=0, atol=1e-5)
    assert torch.equal(param, state["master_param"].half())


@eager_and_compiled
def test_a_remainder_is_exactly_an_fp32_master(target):
    narrow = nn.Parameter(torch.randn(5001).bfloat16())
    wide = nn.Parameter(narrow.detach().float())
    optimizers = [
        build("AdamW", [narrow], target, master_weights="remainder"),
        build("AdamW", [wide], target),
    ]
    for _ in range(20):
        narrow.grad = torch.randn_like(narrow)
        wide.grad = narrow.grad.float()
        for optimizer in optimizers:
            optimizer.step()
    low = optimizers[0].state[narrow]["master_param"]
    # Transformer Engine's layout: the upper half is one too large where the lower is negative.
    high = narrow.detach().view(torch.int16) - (low < 0).short()
    assert torch.equal(torch.stack([low, high], 1).view(torch.float32).flatten(), wide.detach())


@given(st.integers(0, 2**16 - 1), st.sampled_from([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF]))
def test_split_and_join_at_ties_and_edges(high, low):
    value = torch.frombuffer(bytearray(struct.pack("HH", low, high)), dtype=torch.float32)
    weight, remainder = masters.split(value)
    if value.isnan():
        assert weight.isnan() and masters.joined(weight, remainder).isnan()
    else:
        assert weight.view(torch.uint16).item() == high + (low >= 0x8000)
        assert masters.joined(weight, remainder).view(torch.int32) == value.view(torch.int32)


def test_the_cpu_targets_fp8_casts_are_torchs():
    codes = torch.arange(256).to(torch.uint8).view(FP8)
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).float()

    def cast(source, dtype):
        def formula(factor, target, given):
            target.copy_((given.float() * factor).to(dtype))

        target = torch.empty_like(source, dtype=dtype)
        update = KernelKey(formula, 1, (dtype, source.dtype), (0,))
        cpu.CpuTarget().prepare(
            Bucket(update, source.device, [[target], [source]], [source.numel()], [(1.0,)], [0])
        ).run()
        return target.float()

    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(cast(codes, torch.float32), codes.float(), **exactly)
    torch.testing.assert_close(cast(values, FP8), values.clamp(-448, 448).to(FP8).float(), **exactly)


@pytest.mark.parametrize("kind", [Noise.independent, Noise.even])
def test_noise_is_uniform_and_unrelated_between_neighbours_and_parameters(kind):
    size, bound = 1 << 18, 5 / (1 << 9)  # Five standard deviations of a correlation.
    for seed, step in enumerate((0, 1, 2, 1000, 2**24 - 2)):
        first = kind(noise_at(step, seed))
        histogram = torch.bincount(first >> 12, minlength=16) / (size / 16)
        assert (histogram - 1).abs().max() < 5 / (1 << 7)
        for other in (first.roll(1), first.roll(768), kind(noise_at(step, seed + 1))):
            assert torch.corrcoef(torch.stack([first, other]).double())[0, 1].abs() < bound


def test_one_elements_noise_over_time():
    noises = (noise_at(step, size=3) for step in range(2000))
    draws = torch.stack([torch.stack([n.independent(), n.independent(), n.even()]) for n in noises]).double()
    errors = (draws.mean(0) / 65536 - 0.5).abs()
    assert errors[:2].max() < 5 * 0.29 / 2000**0.5 and errors[2].max() < 5 / 2000
    series = torch.cat([draws[1:, :, 2].T, draws[:-1, :2, 2].T])
    assert (torch.corrcoef(series) - torch.eye(5)).abs().max() < 5 / 2000**0.5


@pytest.mark.parametrize("bits", [16, LINEAR_BITS])
def test_linear_noise_is_uniform_and_unrelated_over_time(bits):
    """Between elements, between steps, and between parameters."""
    steps, places, rows = 1000, [0, 1, 2, 32, 768, 1024, 2047], []
    for step in range(steps):
        own, other = (noise_at(step, seed, 2048) for seed in (0, 1))
        rows.append(torch.cat([own.linear(bits)[places], other.linear(bits)[:2]]))
    draws = torch.stack(rows).double() / 2**bits
    assert draws.min() >= 0 and draws.max() < 1
    for series in draws.T:
        assert (torch.histc(series, 4, 0, 1) / (steps / 4) - 1).abs().max() < 5 * (3 / steps) ** 0.5
    series = torch.cat([draws[1:].T, draws[:-1, :2].T])
    assert (torch.corrcoef(series) - torch.eye(len(series))).abs().max() < 5 / steps**0.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, FP8], ids=str)
@pytest.mark.parametrize("value", [1.0, -1.3, 1.999, 200.7, 3e-3, -1e-6, 1e-8, 0.0])
def test_over_all_noise_rounding_has_the_right_mean_and_only_two_results(value, dtype):
    rounded = round_stochastically(torch.full((65536,), value), dtype, torch.arange(65536, dtype=torch.int32))
    info = torch.finfo(dtype)
    spacing = max(abs(value), info.tiny) * info.eps
    assert rounded.dtype == dtype and len(rounded.double().unique()) <= 2
    assert abs(rounded.double().mean() - torch.tensor(value).double()) <= spacing * 2**-13


@eager_and_compiled
def test_stochastic_bf16_weights_follow_updates_below_their_spacing(target):
    settings = {
        "size": 20_000,
        "dtype": torch.bfloat16,
        "name": "SGD",
        "lr": 1e-4,
        "momentum": 0,
        "target": target,
    }
    assert (constant_run(1.0, 1.0, 200, **settings)[0] == 1).all()
    param, _ = constant_run(1.0, 1.0, 200, stochastic_rounding=True, **settings)
    assert param.float().mean().item() == pytest.approx(0.98, abs=3e-4)
    assert param.float().std() < 2**-8  # Independent roundings would spread over twice that.


@pytest.mark.parametrize("form", ["6_bytes", "stochastic"])
def test_rounding_does_not_depend_on_threads_or_torchs_generator(form):
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            torch.manual_seed(count)
            results.append(constant_run(1.0, 0.3, 3, 300_001, torch.bfloat16, **FORMATS[form][1])[0])
    finally:
        torch.set_num_threads(threads)
    assert len(results[0].unique()) > 1
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.float16, FP8], ids=str)
def test_no_update_explodes_when_gradient_scales_spread_1000_times(state_dtype, stochastic):
    param, scales = nn.Parameter(torch.zeros(50_000)), torch.logspace(-5, -2, 50_000)
    optimizer = build("Adam", [param], "cpu", lr=1.0, state_dtype=state_dtype, stochastic_rounding=stochastic)
    for _ in range(1500 if state_dtype == FP8 and stochastic else 300):
        param.data.zero_()
        param.grad = torch.randn_like(param) * scales
        optimizer.step()
        assert param.abs().max() < 3


@pytest.mark.parametrize(
    "options",
    [
        {"state_dtype": FP8},
        {"state_dtype": torch.bfloat16, "stochastic_rounding": True},
        {"state_dtype": torch.float16, "stochastic_rounding": True, "betas": (0.9, 0.9999)},
    ],
    ids=str,
)
def test_a_second_moment_decays_at_the_right_rate(options):
    param, optimizer = constant_run(0.0, 1.0, 1, 20_000, torch.float32, **options)
    start = optimizer.state_dict()["state"][0]["exp_avg_sq"].double().mean()
    param.grad.zero_()
    for _ in range(1000):
        optimizer.step()
    ratio = optimizer.state_dict()["state"][0]["exp_avg_sq"].double().mean() / start
    assert ratio.item() == pytest.approx(optimizer.defaults["betas"][1] ** 1000, rel=0.015)


def test_a_scale_follows_a_jump_in_the_same_step():
    param, optimizer = constant_run(0.0, 1e-6, 3, 1000, torch.float32, state_dtype=FP8)
    param.grad.fill_(1e3)
    optimizer.step()
    assert optimizer.state_dict()["state"][0]["exp_avg"].float().mean().item() == pytest.approx(100, rel=0.01)


@pytest.mark.parametrize("target", ["eager", "cpu"])
@pytest.mark.parametrize("state_dtype", [FP8, torch.float16], ids=str)
@pytest.mark.parametrize("huge", [1e21, -3e38])
def test_a_gradient_whose_square_overflows_stops_only_its_own_element(huge, state_dtype, target):
    """As in torch, where that element's second moment is infinite from then on."""
    ours, theirs = (torch.nn.Parameter(torch.zeros(4096, dtype=torch.bfloat16)) for _ in range(2))
    theirs.data = theirs.data.float()
    options = {"master_weights": "remainder", "state_dtype": state_dtype}
    optimizer = co.compile_step(co.AdamW([ours], weight_decay=0, **options), target, strict=True)
    reference = torch.optim.AdamW([theirs], weight_decay=0)
    for step in range(20):
        ours.grad = torch.ones_like(ours)
        ours.grad[3] = huge if step == 1 else 1
        theirs.grad = ours.grad.float()
        optimizer.step()
        reference.step()
        if step == 10:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert optimizer.state_dict()["state"][0]["exp_avg_sq"].isinf().nonzero().tolist() == [[3]]
    assert ours[3].item() == pytest.approx(theirs[3].item(), rel=2**-8)
    torch.testing.assert_close(ours.float(), theirs, rtol=0.35, atol=0)
    assert ours.float().mean().item() == pytest.approx(theirs.mean().item(), rel=0.02)
