"""`step_and_copy`, against a multiply, an ordinary step and a cast, one after the other."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import compiled_optim as co
from tests.support.configurations import FP8, WITH_A_RULE, build
from tests.support.slow import slow_if
from tests.support.twins import Twins, assert_unchanged, clones, give_gradients, parameters, snapshot

FACTOR = 0.3


def buffers(params, dtype=torch.bfloat16):
    return {param: torch.full_like(param, math.nan, dtype=dtype) for param in params}


def assert_up_to_date(copies):
    for weight, buffer in copies.items():
        torch.testing.assert_close(buffer, weight.detach().to(buffer.dtype), rtol=0, atol=0, equal_nan=True)


def copied_by_kernels(optimizer):
    return sum(bucket.tensors for bucket in co.explain(optimizer).buckets if "16-bit copy" in bucket.kind)


def check_against_three_passes(name, target, dtype=torch.bfloat16, **options):
    params = parameters()
    expected, copies = clones(params), buffers(params, dtype)
    optimizer, reference = (build(name, listed, target, **options) for listed in (params, expected))
    for _ in range(3):
        give_gradients(params)
        for param, other in zip(params, expected, strict=True):
            other.grad = param.grad * FACTOR
        co.step_and_copy(optimizer, copies, FACTOR)
        reference.step()
        assert_up_to_date(copies)
        assert all(torch.equal(p.grad * FACTOR, q.grad) for p, q in zip(params, expected, strict=True))
    exact = {} if target == "inductor" or "max_grad_norm" in options else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(snapshot(optimizer), snapshot(reference), **exact)
    return optimizer


@pytest.mark.parametrize(
    "name", [slow_if(name not in ("FusedAdam", "Lion", "NAdam", "Lamb"), name) for name in WITH_A_RULE]
)
def test_every_optimizer_takes_the_step_of_three_passes(name):
    check_against_three_passes(name, "cpu")


@pytest.mark.parametrize(
    ("target", "dtype", "options"),
    [
        ("cpu", torch.float16, {}),
        ("cpu", torch.bfloat16, {"state_dtype": "int8"}),
        ("cpu", torch.bfloat16, {"state_dtype": FP8}),
        ("cpu", torch.bfloat16, {"max_grad_norm": 1.0, "ema_decay": 0.9}),
        ("eager", torch.bfloat16, {"state_dtype": "bfloat16"}),
        ("eager", torch.float16, {"state_dtype": FP8}),
        slow_if(True, "inductor", torch.bfloat16, {}),
    ],
    ids=str,
)
def test_the_kernel_itself_writes_the_copy(target, dtype, options):
    assert copied_by_kernels(check_against_three_passes("AdamW", target, dtype, **options)) == 5


@given(
    st.lists(st.tuples(st.integers(0, 70), st.booleans(), st.sampled_from("bhsn")), min_size=1, max_size=6),
    st.floats(2.0**-16, 4),
)
def test_any_mix_of_buffers_and_gradients_steps_as_torch(rows, factor):
    """A buffer is bf16, fp16, strided or not there."""
    twins = Twins(params=parameters([(size,) for size, _, _ in rows]), library=torch.optim)
    kinds = {"b": (torch.bfloat16, 1), "h": (torch.float16, 1), "s": (torch.bfloat16, 2)}
    copies = {
        param: torch.full((size * kinds[kind][1],), math.nan, dtype=kinds[kind][0])[:: kinds[kind][1]]
        for param, (size, _, kind) in zip(twins.params, rows, strict=True)
        if kind != "n"
    }

    def run():
        co.step_and_copy(twins.optimizer, copies, factor)
        for expected in (expected for expected in twins.expected if expected.grad is not None):
            expected.grad *= factor

    twins.run = run
    twins.step(2, missing=[index for index, (_, has_grad, _) in enumerate(rows) if not has_grad]).check()
    assert_up_to_date(copies)


@pytest.mark.parametrize("capturable", [False, True])
def test_a_skipped_step_leaves_no_copy_stale(capturable):
    params = parameters()
    optimizer = build("AdamW", params, "cpu", skip_nonfinite=True, capturable=capturable)
    give_gradients(params)
    co.step_and_copy(optimizer, {}, FACTOR)
    before, params[0].grad[0, 0] = snapshot(optimizer), math.inf
    co.step_and_copy(optimizer, copies := buffers(params), FACTOR)
    assert_unchanged(optimizer, before)
    assert_up_to_date(copies)
    assert optimizer.skipped_steps == 1


def test_a_factor_asks_for_no_skip_and_holds_for_one_step():
    param = torch.zeros(2, requires_grad=True)
    optimizer = co.SGD([param], lr=1.0, max_grad_norm=math.inf)
    param.grad = torch.tensor([4.0, math.inf])
    co.step_and_copy(optimizer, {}, torch.tensor([0.5]))
    assert param.tolist() == [-2, -math.inf]
    optimizer.step()
    assert param[0] == -6


def test_the_copy_has_what_a_hook_made_of_the_weight():
    params = parameters()
    optimizer = build("AdamW", params, "cpu")
    optimizer.register_step_post_hook(lambda *_: params[0].data.clamp_(-0.1, 0.1))
    give_gradients(params)
    co.step_and_copy(optimizer, copies := buffers(params), FACTOR)
    assert_up_to_date(copies)


@pytest.mark.parametrize(
    ("copies_of", "message"),
    [
        (lambda a, b: {a.clone(): a.bfloat16()}, "not one of the optimizer's parameters"),
        (lambda a, b: [a.bfloat16()], "must map weights to buffers"),
        (lambda a, b: {a: a.clone()}, "must be a bf16 or fp16 tensor"),
        (lambda a, b: {b: b[1:].bfloat16()}, r"parameter 1 of group 0: its buffer has shape \(7,\)"),
        (lambda a, b: {a: a[:1].bfloat16().expand(8)}, "expanded"),
        (lambda a, b: dict.fromkeys((a, b), a.bfloat16()), "shares memory"),
        (lambda a, b: {a: b.grad.view(torch.bfloat16)[:8]}, "shares memory"),
    ],
)
def test_a_bad_buffer_is_refused(copies_of, message):
    give_gradients(params := parameters([(8,), (8,)]))
    before = snapshot(optimizer := build("AdamW", params, "cpu"))
    with pytest.raises((ValueError, TypeError), match=message):
        co.step_and_copy(optimizer, copies_of(*params))
    assert_unchanged(optimizer, before)


def test_a_step_that_would_miss_the_factor_is_refused():
    with pytest.raises(TypeError, match="call compile_step"):
        co.step_and_copy(torch.optim.AdamW(parameters()), {}, FACTOR)
