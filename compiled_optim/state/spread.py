"""The norm and the overflow flag of gradients that several ranks hold.

The collectives follow from the parameters alone, so they match whichever gradients a rank has.
Dynamo can trace all that concerns DTensors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from compiled_optim._torch.dtensor import all_reduce
from compiled_optim.state.collectives import device_of
from compiled_optim.state.shards import aligned, is_sharded, local

# A process group, or a device mesh and one of its dimensions.
Axis = Any
# How a parameter is distributed: pairs of an axis and True if it is sharded there, or False if replicated.
Cut = tuple[tuple[Axis, bool], ...]


def cut_of(param: Any) -> Cut:
    """How a DTensor is distributed. Empty for a plain tensor."""
    if not is_sharded(param) or param.device_mesh.get_coordinate() is None:
        return ()
    return tuple([((param.device_mesh, i), not p.is_replicate()) for i, p in enumerate(param.placements)])


def ranks_along(axis: Axis) -> list[int]:
    return dist.get_process_group_ranks(axis[0].get_group(axis[1]) if isinstance(axis, tuple) else axis)


def device_along(axis: Axis) -> torch.device:
    return torch.device(axis[0].device_type) if isinstance(axis, tuple) else device_of(axis)


def reduced(value: Tensor, op: str, axes: Sequence[Axis]) -> Tensor:
    for axis in axes:
        value = all_reduce(value.to(device_along(axis)), op, axis)
    return value


class Spread:
    """An optimizer's parameters and this rank's gradients (or None), with how each is distributed."""

    def __init__(
        self,
        params: list[Tensor],
        grads: list[Any],
        cuts: list[Cut] | None = None,
        others: tuple[Axis, ...] = (),
    ) -> None:
        """`others` are groups whose ranks step other parameters."""
        self.params, self.grads, self.others = params, grads, others
        self.cuts = [cut_of(param) for param in params] if cuts is None else cuts

    def norm(self, local_norm: Callable[[list[Tensor]], Tensor], order: float) -> Tensor:
        """`local_norm` over all ranks, with each replica counted once. For `inf` it is an upper bound."""
        device = self.params[0].device if self.params else torch.device("cpu")
        # Lists and no dicts, since Dynamo in torch 2.7 cannot hash a mesh.
        left = [
            (cut, None if grad is None else local(aligned(param, grad)))
            for cut, param, grad in zip(self.cuts, self.params, self.grads, strict=True)
        ]
        parts = []
        while left:
            cut = left[0][0]
            grads = [grad for other, grad in left if other == cut and grad is not None]
            left = [(other, grad) for other, grad in left if other != cut]
            part = local_norm(grads) if grads else torch.zeros((), device=device)
            axes = [axis for axis, is_split in cut if is_split]
            part = part.to(_precision([*axes, *self.others], part))
            part = reduced(part * part if order == 2 else part, "sum", axes).to(device)
            parts.append(part / _holders(cut, self.others) if self.others else part)
        total = torch.stack([part.to(parts[0]) for part in parts]).sum() if parts else torch.zeros(())
        for place, axis in enumerate(self.others):
            repeats = _holders(tuple([(earlier, True) for earlier in self.others[:place]]), (axis,))
            total = reduced(total.to(_precision([axis], total)) / repeats, "sum", [axis]).to(device)
        return total.sqrt() if order == 2 else total

    def flag(self, flag: Tensor) -> Tensor:
        """1 if `flag` is 1 on any rank. Replicas count, since they may hold different terms of a sum."""
        axes = dict.fromkeys(axis for cut in self.cuts for axis, _ in cut)
        return reduced(flag, "max", [*axes, *self.others]).to(flag.device)


def norm_over(
    spread: Spread | None, grads: list[Tensor], local_norm: Callable[[list[Tensor]], Tensor], order: float
) -> Tensor:
    """The norm over all ranks of `spread`. If that is None, the local norm of `grads`."""
    if spread is None and any(is_sharded(grad) for grad in grads):
        raise RuntimeError("A gradient is a DTensor, but its parameter is not")
    if spread is not None:
        return spread.norm(local_norm, order)
    return local_norm(grads) if grads else torch.zeros((), device="cpu")


def spread_over_meshes(params: list[Tensor], grad_of: Callable[[Tensor], Any]) -> Spread | None:
    if not any(is_sharded(param) for param in params):
        return None
    return Spread(params, [grad_of(param) for param in params])


def _precision(axes: list[Axis], part: Tensor) -> torch.dtype:
    """The dtype in which to all-reduce a norm. All ranks must agree on it, and not every device has fp64."""
    if not axes:
        return torch.float64 if part.is_cpu else part.dtype
    on_host = part.is_cpu and all(device_along(axis).type == "cpu" for axis in axes)
    return torch.float64 if on_host else torch.float32


def _holders(cut: Cut, groups: tuple[Axis, ...]) -> int:
    """How many ranks of `groups` hold the same sum for a tensor that is distributed as `cut`."""
    shared = [set(ranks_along(axis)) & set(ranks_along(group)) for axis, _ in cut for group in groups]
    return math.prod(map(len, shared))
