"""Every way in, storage format, scaler and clipping gives the same step: torch's, as fp64 computes it."""

import functools
import itertools

import pytest
import torch

import compiled_optim as co
from tests.support.configurations import FORMATS
from tests.support.slow import EVERYTHING, slow_if
from tests.support.twins import parameters, snapshot
from tests.support.ways_in import WAYS, enter

ALL_FORMATS = {"fp32": (torch.float32, {}), **FORMATS}
SHAPES = [(40, 25), (33,), ()]
STEPS, OVERFLOWS, MAX_NORM = 6, (0, 3), 20.0
# A large eps makes Adam depend on the size of the gradients, and so on unscaling and clipping.
OPTIONS = {"lr": 0.05, "eps": 1.0, "weight_decay": 0.1}


def groups(params):
    return [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.0}]


def start(dtype):
    torch.manual_seed(0)
    return [torch.nn.Parameter(param.detach() / 16) for param in parameters(SHAPES, dtype)]


def gradients(step, dtype):
    """Multiples of 1/64, which every dtype holds and every loss scale leaves exact."""
    torch.manual_seed(step + 1)
    return [((torch.rand(shape) * 128 + 32).round() * (1 + step % 2) / 64).to(dtype) for shape in SHAPES]


def flat(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def set_lr(optimizer, step):
    for group in optimizer.param_groups:
        group["lr"] = OPTIONS["lr"] * 0.9**step


@functools.cache
def exact(dtype, scaled, max_norm):
    """How far torch moves each weight in fp64, and its last gradient norm."""
    params = [param.detach().double().requires_grad_() for param in start(dtype)]
    optimizer = torch.optim.AdamW(groups(params), foreach=False, **OPTIONS)
    for step in (step for step in range(STEPS) if not (scaled and step in OVERFLOWS)):
        for param, grad in zip(params, gradients(step, dtype), strict=True):
            param.grad = grad.double()
        norm = torch.nn.utils.clip_grad_norm_(params, max_norm or float("inf"))
        set_lr(optimizer, step)
        optimizer.step()
    return flat(params) - flat(start(dtype)), norm


def train(way, form, scaled, max_norm):
    dtype, storage = ALL_FORMATS[form]
    params, scaler = start(dtype), co.GradScaler(64.0, growth_interval=2) if scaled else None
    optimizer = co.AdamW(groups(params), **OPTIONS, **storage, **WAYS[way].options)
    step = enter(WAYS[way], optimizer, scaler, max_norm)
    for index in range(STEPS):
        for param, grad in zip(params, gradients(index, dtype), strict=True):
            param.grad = scaler.scale(grad).to(dtype) if scaled else grad
        if scaled and index in OVERFLOWS:
            params[1].grad[7] = float("inf")
        set_lr(optimizer, index)
        step()
    assert not scaled or scaler.get_scale() == 64.0  # Halved twice, and doubled twice.
    return optimizer


@functools.cache
def by_compile_step(*case):
    return snapshot(train("compile_step", *case))


def cases():
    """A way that Dynamo traces costs seconds a case, so there the formats share out scaling and clipping.

    Those that trace the making of state too share out the formats. `make test-slow` runs the whole product.
    """
    nested = [way for way in WAYS if "inside" in way]
    settings = list(itertools.product((False, True), (None, MAX_NORM)))
    for (row, form), (column, way) in itertools.product(enumerate(ALL_FORMATS), enumerate(WAYS)):
        own = settings
        if WAYS[way].traces and not EVERYTHING:
            # Only a capturable step stays in the graph when it is scaled.
            own = settings[:2] if way.startswith("inside") and form != "fp32" else settings
            own = own if form == "fp32" else [own[(row + column) % len(own)]]
        for scaled, max_norm in own:
            name = (
                f"{form}-{'scaled' if scaled else 'unscaled'}-{'clipped' if max_norm else 'unclipped'}-{way}"
            )
            repeats = way != nested[row % len(nested)] if row else scaled != bool(max_norm)
            yield slow_if(way in nested and repeats, form, scaled, max_norm, way, id=name)


@pytest.mark.parametrize(("form", "scaled", "max_norm", "way"), list(cases()))
def test_the_same_step(form, scaled, max_norm, way):
    optimizer = train(way, form, scaled, max_norm)
    (weights, state), dtype = snapshot(optimizer), ALL_FORMATS[form][0]
    moved, norm = exact(dtype, scaled, max_norm)

    # Losing one step, the clipping or the unscaling changes the movement by more than 10%.
    error = flat(weights) - flat(start(dtype)) - moved
    assert error.norm() / moved.norm() < (1e-6 if form == "fp32" else 0.05)
    assert error.mean().abs() / moved.abs().mean() < (1e-6 if form == "fp32" else 0.005)
    assert [own["step"] for own in state.values()] == [STEPS - scaled * len(OVERFLOWS)] * len(SHAPES)
    if max_norm:
        torch.testing.assert_close(optimizer.grad_norm.double(), norm, rtol=1e-6, atol=0)

    report = co.explain(optimizer)
    (bucket,) = report.buckets
    assert (bucket.target, bucket.tensors, bucket.elements) == (WAYS[way].runs_on, len(SHAPES), len(moved))
    assert report.fallbacks == ()
    if bucket.target == "cpu":
        torch.testing.assert_close((weights, state), by_compile_step(form, scaled, max_norm), rtol=0, atol=0)
