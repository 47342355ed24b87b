"""Swaps the weights for their moving averages, and back."""

import contextlib
from collections.abc import Iterator

import torch

from compiled_optim.state.shards import local
from compiled_optim.step.stepper import stepper_of
from compiled_optim.storage.storage import EMA


@contextlib.contextmanager
def averaged_weights(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    groups = [group for group in optimizer.param_groups if group.get("ema_decay") is not None]
    if not groups:
        raise RuntimeError("ema_weights needs an optimizer that was given ema_decay")
    params = dict.fromkeys(
        p for group in groups for p in group["params"] if EMA in optimizer.state.get(p, ())
    )
    saved = [local(param).detach().clone() for param in params]
    stepper = stepper_of(optimizer)
    if not stepper.has_ema_weights:
        stepper.early_averages.restart()
    was_swapped, stepper.has_ema_weights = stepper.has_ema_weights, True
    try:
        for param in params:
            local(param).detach().copy_(local(optimizer.state[param][EMA]))
        yield
    finally:
        stepper.has_ema_weights = was_swapped
        for param, weight in zip(params, saved, strict=True):
            local(param).detach().copy_(weight)
