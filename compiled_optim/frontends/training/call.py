"""What one call of `train` asks of its graph, and how the graph's gradients reach `.grad`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.dynamo import deferred_writes
from compiled_optim._torch.tensors import version_of
from compiled_optim.frontends.training.data_parallel import DataParallel
from compiled_optim.state.shards import local
from compiled_optim.step.begin import Step


class NotOneGraph(Exception):
    """This call cannot be one graph. Nothing has been written."""


@dataclass
class Call:
    optimizers: list[Any]
    # Their parameters that require a gradient.
    params: list[Tensor]
    scaler: Any
    parallel: DataParallel
    updates: bool
    # The step that a graph may take.
    step: Step | None
    # Whether `.grad` holds the sums of earlier calls.
    adds: bool = False
    # Whether the gradients stay on this rank, for a later call to send.
    defers: bool = False
    # `weight` multiplies this call's loss, and `factor` the finished sums before the update.
    weight: Tensor | None = None
    factor: Tensor | None = None
    has_stepped: bool = False
    # For each optimizer, flags that are set if its step was skipped.
    skips: dict[Any, list[Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._sums = [(p, grad, version_of(grad)) for p in self.params if (grad := p.grad) is not None]

    def loss_scale(self) -> Tensor | None:
        if self.scaler is None:
            return self.weight
        scale = scale_of(self.scaler, self.params[0].device)
        return scale if self.weight is None else scale * self.weight

    def has_skipped(self, optimizer: Any) -> bool:
        """Whether the optimizer's step was skipped.

        It waits for the device, if a step can be skipped at all.
        """
        return any(map(bool, self.skips.get(optimizer, ())))

    def agree(self, mark: int | None) -> bool:
        """Whether the graph takes the step. Replicas do so only if all have one, with the same `mark`.

        HCCL may not pair a graph's collective with an eager one, and CANN's two AdamW ops round differently.
        """
        if self.step is not None and not (self.parallel.all_have(mark or 0) and mark):
            self.step = None
        return self.step is not None

    def require_sums_intact(self) -> None:
        """Raise if the forward pass has cleared the sums that this call adds to."""
        if self.adds and self._sums and all(is_cleared(*entry) for entry in self._sums):
            raise RuntimeError(
                "The function has cleared the gradients of an accumulation. "
                "Remove zero_grad() from it: each update clears them"
            )

    def require_optimized(
        self, inputs: Sequence[Any], trained: Sequence[int], written: Sequence[int]
    ) -> None:
        """Raise if a trained input is not a parameter, or `.grad` is written.

        Dynamo does not guard on that.
        """
        ours = set(map(id, self.params))
        for tensor in (inputs[place] for place in trained if id(inputs[place]) not in ours):
            shape = tuple(tensor.shape)
            raise NotOneGraph(f"a tensor of shape {shape} needs a gradient but is not optimized")
        if written and not {id(inputs[place]) for place in written}.isdisjoint(id(s[1]) for s in self._sums):
            raise NotOneGraph("the function writes to .grad")

    def require_no_deferred_writes(self, holds_update: bool) -> None:
        """Raise if the trace sets `.grad` or changes the optimizer, which Dynamo would do too late."""
        changed, attributes = deferred_writes()
        if "grad" in attributes:
            raise NotOneGraph("the function sets .grad, or calls backward() itself")
        for optimizer in self.optimizers if holds_update else ():
            groups, state = optimizer.param_groups, optimizer.state
            parts = (optimizer, groups, state, *groups, *state.values(), *(g["params"] for g in groups))
            if not changed.isdisjoint(map(id, parts)):
                raise NotOneGraph("the function changes the optimizer")


def scale_of(scaler: Any, device: torch.device) -> Tensor:
    """The scaler's scale tensor. If it has none yet, it is made on this device."""
    if scaler._scale is None:
        scaler._lazy_init_scale_growth_tracker(device)
    return scaler._scale


def is_cleared(param: Tensor, grad: Tensor, version: int) -> bool:
    """Whether `zero_grad` has been called since the parameter had this gradient, at this version."""
    return param.grad is None or (
        param.grad is grad and version_of(grad) != version and not local(grad).any()
    )


@torch.no_grad()
def store_gradients(params: Sequence[Tensor], grads: Sequence[Tensor], others: Sequence[Any]) -> None:
    """Add to `.grad`, or set it. A gradient is copied if it is expanded, returned twice or among `others`."""
    sums = [(param.grad, grad) for param, grad in zip(params, grads, strict=True) if param.grad is not None]
    taken = set(map(_address, others))
    for param, grad in zip(params, grads, strict=True):
        if param.grad is None:
            address = _address(grad)
            is_unshared = address is None or (address not in taken and grad.stride() == param.stride())
            param.grad = grad if is_unshared else torch.empty_like(param, dtype=grad.dtype).copy_(grad)
            taken.add(address)
    if sums:
        torch._foreach_add_(*map(list, zip(*sums, strict=True)))


def _address(value: Any) -> int | None:
    has_storage = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if has_storage else None
