"""Notices calls to `torch.nn.utils.clip_grad_norm_`, which does nothing to a parameter without a gradient."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils import clip_grad

_watchers: list[Callable[[list[torch.Tensor]], None]] = []
# `clip_grad_norm_` looks `_clip_grads_with_norm_` up on each call, so any import of it sees the patch.
_PLACES = ((clip_grad, "_clip_grads_with_norm_"), (torch.nn.utils, "clip_grads_with_norm_"))
_ORIGINAL = clip_grad._clip_grads_with_norm_


def watch_clipping(watcher: Callable[[list[torch.Tensor]], None]) -> Callable[[], None]:
    """Call `watcher` with the parameters before each clipping. Returns a function that stops this."""

    def stop() -> None:
        _watchers.remove(watcher)
        _install(_watched if _watchers else _ORIGINAL)

    _watchers.append(watcher)
    _install(_watched)
    return stop


def _install(function: Callable[..., None]) -> None:
    for module, name in _PLACES:
        setattr(module, name, function)


@functools.wraps(_ORIGINAL)
def _watched(parameters: Any, *args: Any, **kwargs: Any) -> None:
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    for watcher in _watchers:
        watcher(parameters)
    _ORIGINAL(parameters, *args, **kwargs)
