"""Undoes a step that is not ours, whatever it did to weights, gradients, state, groups and attributes."""

import collections
import types
from collections.abc import Callable
from typing import Any

import torch

from compiled_optim.ir.layout import repeats_elements


def checkpoint(optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    """Save the optimizer, with its tensors copied to the host.

    Returns a function that restores it in place.
    """
    saved: dict[int, tuple[Any, Any]] = {}
    pending: list[Any] = [vars(optimizer)]
    while pending:
        if id(value := pending.pop()) in saved:
            continue
        if isinstance(value, torch.Tensor):
            grad = value.grad if value.is_leaf else None
            saved[id(value)] = value, (value.detach(), value.detach().to("cpu", copy=True), grad)
            pending.append(grad)
        elif isinstance(value, dict):
            saved[id(value)] = value, dict(value)
            pending += value.values()
        elif isinstance(value, list | set | tuple | collections.deque):
            saved[id(value)] = value, list(value)
            pending += value
        elif _is_part_of_an_optimizer(value):
            pending.append(vars(value))

    @torch.no_grad()
    def undo() -> None:
        for value, contents in saved.values():
            if isinstance(value, torch.Tensor):
                _restore(value, *contents)
            elif not isinstance(value, tuple):
                value.clear()
                (value.update if isinstance(value, dict | set) else value.extend)(contents)

    return undo


def _is_part_of_an_optimizer(value: Any) -> bool:
    """Whether to save an object's attributes, as for a preconditioner. Models and functions are left out."""
    is_shared = type(value).__module__.partition(".")[0] in ("compiled_optim", "logging", "enum")
    return hasattr(value, "__dict__") and not (
        is_shared or callable(value) or isinstance(value, types.ModuleType)
    )


def _restore(tensor: torch.Tensor, memory: torch.Tensor, values: torch.Tensor, grad: Any) -> None:
    if (tensor.shape, tensor.dtype) != (memory.shape, memory.dtype):
        tensor.data = memory
    if tensor.layout != torch.strided or not repeats_elements(tensor):
        tensor.copy_(values)
    if tensor.is_leaf and tensor.grad is not grad:
        tensor.grad = grad
