"""What one call of `train` asks of its graph, and how the graph's gradients reach `.grad`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.dynamo import deferred_writes
from compiled_optim.step.begin import Step


class NotOneGraph(Exception):
    """This call cannot be one graph. Nothing has been written."""


@dataclass
class Call:
    optimizers: list[Any]
    # Their parameters that require a gradient.
    params: list[Tensor]
    scaler: Any
    # The step that a graph may take, if this call updates.
    step: Step | None = None
    has_stepped: bool = False

    def require_optimized(self, inputs: Sequence[Any], trained: Sequence[int]) -> None:
        """Dynamo does not guard on which tensor an input is, so this is asked on every call."""
        ours = set(map(id, self.params))
        for tensor in (inputs[place] for place in trained if id(inputs[place]) not in ours):
            shape = tuple(tensor.shape)
            raise NotOneGraph(f"a tensor of shape {shape} needs a gradient but is not optimized")

    def require_no_deferred_writes(self, holds_update: bool) -> None:
        """For the trace that Dynamo is compiling. These would come after what has to see them."""
        changed, attributes = deferred_writes()
        if "grad" in attributes:
            raise NotOneGraph("the function sets .grad, or calls backward() itself")
        for optimizer in self.optimizers if holds_update else ():
            groups, state = optimizer.param_groups, optimizer.state
            parts = (optimizer, groups, state, *groups, *state.values(), *(g["params"] for g in groups))
            if not changed.isdisjoint(map(id, parts)):
                raise NotOneGraph("the function changes the optimizer")


@torch.no_grad()
def store_gradients(params: Sequence[Tensor], grads: Sequence[Tensor], others: Sequence[Any]) -> None:
    """Add to `.grad`, or set it. A compiler may return a tensor twice, expanded, or from among `others`."""
    sums = [(param.grad, grad) for param, grad in zip(params, grads, strict=True) if param.grad is not None]
    taken = set(map(_address, others))
    for param, grad in zip(params, grads, strict=True):
        if param.grad is None:
            address = _address(grad)
            is_own = address is None or (address not in taken and grad.stride() == param.stride())
            param.grad = grad if is_own else torch.empty_like(param, dtype=grad.dtype).copy_(grad)
            taken.add(address)
    if sums:
        torch._foreach_add_(*map(list, zip(*sums, strict=True)))


def _address(value: Any) -> int | None:
    has_storage = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if has_storage else None
