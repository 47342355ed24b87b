"""Every way to take a step, behind one interface."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import compiled_optim as co
from tests.support.mid_graph import mid_graph
from tests.support.slow import EVERYTHING
from tests.support.twins import CountingBackend


class Way(NamedTuple):
    # From an optimizer and a scaler (or None) to a function that steps on the gradients in `.grad`.
    build: Callable
    # What `explain` must name as the target.
    runs_on: str = "cpu"
    options: dict = {}  # noqa: RUF012
    compiles_step: bool = False
    # Whether Dynamo sees the tensors, and so compiles again when they change.
    traces: bool = True
    # Whether it sees all gradients at once, which a scaler and clipping need.
    scales: bool = True


def plain(optimizer, scaler):
    return (lambda: scaler.minimize(optimizer)) if scaler else (lambda: optimizer.step())


def resolve(backend):
    return CountingBackend("aot_eager" if EVERYTHING else "eager") if backend == "unknown" else backend


def directly(backend, optimizer, scaler):
    step = torch.compile(optimizer.step, backend=resolve(backend), fullgraph=True)
    if scaler is None:
        return step
    optimizer.step = step
    return plain(optimizer, scaler)


def inside_a_function(backend, optimizer, scaler):
    # Unless it is capturable, a step that reads the overflow flag or counts in Python runs between graphs.
    is_fused_adam = isinstance(optimizer, co.FusedAdam)
    capturable = optimizer.capturable if is_fused_adam else optimizer.defaults.get("capturable")
    counts_in_groups = isinstance(optimizer, co.FusedAdam | co.AdamWScheduleFree | co.Prodigy)
    whole = bool(capturable) or not (scaler or counts_in_groups)
    compiled = torch.compile(mid_graph(optimizer, scaler), backend=resolve(backend), fullgraph=whole)
    return lambda: (compiled(), scaler and scaler.update())


def ending_a_function(fullgraph, optimizer, scaler):
    compiled = torch.compile(
        lambda: scaler.step(optimizer) if scaler else optimizer.step(), fullgraph=fullgraph
    )
    return lambda: (compiled(), scaler and scaler.update())


def captured(optimizer, scaler):
    replays = []

    def step():
        """Captures again whenever the recording no longer fits, as its error asks."""
        params = [param for group in optimizer.param_groups for param in group["params"]]
        if all(param.grad is None for param in params):
            return
        try:
            return replays[-1](), scaler and scaler.update()
        except (IndexError, RuntimeError) as error:
            if replays and "no longer fits" not in str(error):
                raise
        for param in params:
            param.requires_grad_(param.grad is not None)
        replays.append(co.capture(optimizer, scaler))
        for param in params:
            param.requires_grad_()
        step()

    return step


def train_step(optimizer, scaler):
    def loss(pairs):
        return sum((param * grad).sum().float() for param, grad in pairs)

    train = co.compile_train_step(loss, optimizer, scaler=scaler)

    def step():
        """The loss is linear, so backward finds the gradients that were in `.grad`."""
        params = [param for group in optimizer.param_groups for param in group["params"]]
        scale = scaler.get_scale() if scaler else 1
        pairs = [(param, param.grad / scale) for param in params if param.grad is not None]
        optimizer.zero_grad()
        if pairs:
            train(pairs)

    return step


def in_backward(optimizer, scaler):
    def step():
        """A handle for each step, since the parameters may change. Each gradient is a bucket."""
        params = [param for group in optimizer.param_groups for param in group["params"]]
        grads = {param: param.grad for param in params if param.grad is not None}
        optimizer.zero_grad()
        handle = co.step_in_backward(optimizer, bucket_bytes=0)
        try:
            torch.autograd.backward(list(grads), list(grads.values()))
            optimizer.step()
        finally:
            handle.remove()

    return step


CAPTURABLE = {"capturable": True}
WAYS = {
    "eager": Way(plain, "eager", traces=False),
    "compile_step": Way(plain, compiles_step=True, traces=False),
    "capture": Way(captured, options=CAPTURABLE, compiles_step=True, traces=False),
    "step_in_backward": Way(in_backward, compiles_step=True, traces=False, scales=False),
    "compile_train_step": Way(train_step, compiles_step=True),
    "capturable inside inductor": Way(partial(inside_a_function, "inductor"), options=CAPTURABLE),
}
for _backend in ("inductor", "aot_eager", "compiled_optim", "unknown"):
    _target = "torch.compile" if _backend == "unknown" else "cpu"
    WAYS[_backend] = Way(partial(directly, _backend), _target, traces=_backend == "unknown")
    WAYS[f"inside {_backend}"] = Way(partial(inside_a_function, _backend), _target)
if EVERYTHING:  # Both end in the same step as "inductor".
    WAYS["between graphs"] = Way(partial(ending_a_function, False), traces=False)
    WAYS["after the graph"] = Way(partial(ending_a_function, True), traces=False)


def enter(way, optimizer, scaler=None, max_grad_norm=None):
    """Clipping is set through `compile_step`, with the eager target where the way must do the compiling."""
    if way.compiles_step or max_grad_norm or not type(optimizer).__module__.startswith("compiled_optim"):
        co.compile_step(optimizer, "auto" if way.compiles_step else "eager", max_grad_norm, strict=True)
    return way.build(optimizer, scaler)
