"""Tells a gradient's hook whether its backward pass started from a loss that a scaler has scaled."""

import functools
from collections import deque
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.optimizer import backward_pass_id
from compiled_optim._torch.tracing import tree_leaves

# The latest such passes. Several threads may each be running one.
_scaled_passes: deque[int] = deque(maxlen=64)


def _mark_scaled(losses: Any) -> None:
    for loss in tree_leaves(losses):
        if isinstance(loss, Tensor) and loss.requires_grad:
            loss.register_hook(lambda _: _scaled_passes.append(backward_pass_id()))


def watch_scalers(cls: Any = torch.amp.GradScaler) -> None:
    """From now on, have torch's scaler and its subclasses, ours among them, mark what they scale."""
    scale = vars(cls).get("scale")
    if scale is not None and not hasattr(scale, "marks_losses"):

        def marking(self: Any, outputs: Any) -> Any:
            scaled = scale(self, outputs)
            if self.is_enabled() and not torch.compiler.is_compiling():
                _mark_scaled(scaled)
            return scaled

        cls.scale = functools.wraps(scale)(marking)
        cls.scale.marks_losses = True
    for subclass in cls.__subclasses__():
        watch_scalers(subclass)


def is_loss_scaled() -> bool:
    return backward_pass_id() in _scaled_passes
