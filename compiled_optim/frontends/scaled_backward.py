"""Tells a gradient's hook whether its backward pass started from a loss that our scaler has scaled."""

from collections import deque
from typing import Any

from torch import Tensor

from compiled_optim._torch.optimizer import backward_pass_id
from compiled_optim._torch.tracing import tree_leaves

# The latest such passes. Several threads may each be running one.
_scaled_passes: deque[int] = deque(maxlen=64)


def mark_scaled(losses: Any) -> None:
    for loss in tree_leaves(losses):
        if isinstance(loss, Tensor) and loss.requires_grad:
            loss.register_hook(lambda _: _scaled_passes.append(backward_pass_id()))


def is_loss_scaled() -> bool:
    return backward_pass_id() in _scaled_passes
