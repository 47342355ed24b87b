"""Refuses an optimizer that was made before FSDP replaced its parameters, and so would never train them."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.sharding import any_in_a_module, sharded_shapes
from compiled_optim.state.groups import params_of

_cleared: weakref.WeakSet[Any] = weakref.WeakSet()


def refuse_replaced(optimizer: Any, grad_of: Callable[[Tensor], Any]) -> None:
    """Raise if no parameter has a gradient or a module, and all have shapes that FSDP has sharded."""
    if "torch.distributed.fsdp" not in sys.modules or optimizer in _cleared:
        return
    params = params_of(optimizer)
    are_plain = all(type(param) is torch.nn.Parameter for param in params)
    if params and are_plain and all(grad_of(param) is None for param in params):
        shapes = sharded_shapes()
        if all(param.shape in shapes for param in params) and not any_in_a_module(params):
            raise RuntimeError(
                f"FSDP has replaced this {type(optimizer).__name__}'s parameters, so no step would reach the "
                "model. Make the optimizer after sharding"
            )
    _cleared.add(optimizer)
