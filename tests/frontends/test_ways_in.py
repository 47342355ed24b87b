"""Every way in, class, storage format, scaler and clipping gives the same step, as fp64 computes it."""

import functools
import itertools

import pytest
import torch

import compiled_optim as co
from tests.support.configurations import FORMATS
from tests.support.slow import EVERYTHING, slow_if
from tests.support.twins import parameters, reference, snapshot
from tests.support.ways_in import WAYS, enter

ALL_FORMATS = {"fp32": (torch.float32, {}), **FORMATS}
# What else a step can have to do: count in groups, reduce in stages, and keep an average.
OTHERS = {
    "FusedAdam": (co.FusedAdam, {}),
    "Lamb": (co.Lamb, {}),
    "watched": (co.AdamW, {"ema_decay": 0.75, "track_norms": True}),
}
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
def exact(algorithm, dtype, scaled, max_norm):
    """The weights at the start and after each step in fp64, and the last gradient norm."""
    params = [param.detach().double().requires_grad_() for param in start(dtype)]
    optimizer, path = reference(algorithm, groups(params), **OPTIONS), [flat(params)]
    for step in (step for step in range(STEPS) if not (scaled and step in OVERFLOWS)):
        for param, grad in zip(params, gradients(step, dtype), strict=True):
            param.grad = grad.double()
        norm = torch.nn.utils.clip_grad_norm_(params, max_norm or float("inf"))
        set_lr(optimizer, step)
        optimizer.step()
        path.append(flat(params))
    return path, norm


def train(way, form, scaled, max_norm):
    (dtype, storage), (cls, options) = (
        ALL_FORMATS.get(form, ALL_FORMATS["fp32"]),
        OTHERS.get(form, (co.AdamW, {})),
    )
    params, scaler = start(dtype), co.GradScaler(64.0, growth_interval=2) if scaled else None
    optimizer = cls(groups(params), **OPTIONS, **options, **storage, **WAYS[way].options)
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


def name(form, scaled, max_norm, way):
    return f"{form}-{'scaled' if scaled else 'unscaled'}-{'clipped' if max_norm else 'unclipped'}-{way}"


def cases():
    """A way that Dynamo traces costs seconds a case, so there the formats share out scaling and clipping.

    Those that trace the making of state too share out the formats. `make test-slow` runs the whole product.
    """
    nested = [way for way in WAYS if "inside" in way]
    settings = list(itertools.product((False, True), (None, MAX_NORM)))
    for (row, form), (column, way) in itertools.product(enumerate(ALL_FORMATS), enumerate(WAYS)):
        own = settings if WAYS[way].scales else settings[:1]
        if WAYS[way].traces and not EVERYTHING:
            # Only a capturable step stays in the graph when it is scaled.
            own = settings[:2] if way.startswith("inside") and form != "fp32" else settings
            own = own if form == "fp32" else [own[(row + column) % len(own)]]
        for scaled, max_norm in own:
            repeats = way != nested[row % len(nested)] if row else scaled != bool(max_norm)
            is_slow = way in nested and (repeats or form in ("fp16_default", "fp16_master"))
            is_slow |= WAYS[way].traces and form in (
                "6_bytes",
                "stochastic",
            )  # Other formats have their parts.
            is_slow |= way == "capture" and row > 0 and not (scaled and max_norm)
            yield slow_if(is_slow, form, scaled, max_norm, way, id=name(form, scaled, max_norm, way))


@pytest.mark.parametrize(("form", "scaled", "max_norm", "way"), list(cases()))
def test_the_same_step(form, scaled, max_norm, way):
    optimizer = train(way, form, scaled, max_norm)
    (weights, state), dtype = snapshot(optimizer), ALL_FORMATS[form][0]
    path, norm = exact("AdamW", dtype, scaled, max_norm)
    moved = path[-1] - path[0]

    # Losing one step, the clipping or the unscaling changes the movement by more than 10%.
    error = flat(weights) - flat(start(dtype)) - moved
    assert error.norm() / moved.norm() < (1e-6 if form == "fp32" else 0.05)
    assert error.mean().abs() / moved.abs().mean() < (1e-6 if form == "fp32" else 0.005)
    assert [own["step"] for own in state.values()] == [STEPS - scaled * len(OVERFLOWS)] * len(SHAPES)
    if max_norm:
        torch.testing.assert_close(optimizer.grad_norm.double(), norm, rtol=1e-6, atol=0)

    report = co.explain(optimizer)
    tensors, elements = len(SHAPES), len(moved)
    (bucket,) = report.buckets
    assert (bucket.target, bucket.tensors, bucket.elements) == (WAYS[way].runs_on, tensors, elements)
    assert report.fallbacks == ()
    if WAYS[way].runs_on == "cpu":
        torch.testing.assert_close((weights, state), by_compile_step(form, scaled, max_norm), rtol=0, atol=0)


def other_cases():
    """By default only a capture has a scaler and clipping, and a way that traces takes one case at most."""
    quick = {
        "inside inductor": ("Lamb", False, None),
        "capturable inside inductor": ("FusedAdam", True, MAX_NORM),
        "compile_train_step": ("watched", False, None),
    }
    for *case, way in itertools.product(OTHERS, (False, True), (None, MAX_NORM), WAYS):
        _, scaled, max_norm = case
        if WAYS[way].scales or not (scaled or max_norm):
            is_quick = (
                quick.get(way) == tuple(case)
                if WAYS[way].traces
                else scaled == bool(max_norm) == (way == "capture")
            )
            yield slow_if(not is_quick, *case, way, id=name(*case, way))


@pytest.mark.parametrize(("form", "scaled", "max_norm", "way"), list(other_cases()))
def test_other_classes_and_options(form, scaled, max_norm, way):
    optimizer = train(way, form, scaled, max_norm)
    (weights, state), (path, norm) = (
        snapshot(optimizer),
        exact("Lamb" if form == "Lamb" else "AdamW", torch.float32, scaled, max_norm),
    )

    def assert_moved(tensors, expected):
        assert (flat(tensors) - expected).norm() / (expected - path[0]).norm() < 1e-6

    assert_moved(weights, path[-1])
    counted = optimizer.param_groups if form == "FusedAdam" else state.values()
    assert {int(holder["step"]) for holder in counted} == {len(path) - 1}
    if form == "watched":
        average = functools.reduce(lambda average, weight: 0.75 * average + 0.25 * weight, path)
        assert_moved([kept["ema"] for kept in state.values()], average)
        norms = flat([kept["update_norm"] for kept in state.values()])
        torch.testing.assert_close(norms.norm(), (path[-1] - path[-2]).norm(), rtol=1e-6, atol=0)
    if max_norm:
        torch.testing.assert_close(optimizer.grad_norm.double(), norm, rtol=1e-6, atol=0)
    assert co.explain(optimizer).fallbacks == ()
    if WAYS[way].runs_on == "cpu":
        torch.testing.assert_close((weights, state), by_compile_step(form, scaled, max_norm), rtol=0, atol=0)
