"""DTensors, of which a kernel takes only this rank's part."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.dtensor import all_reduce
from compiled_optim._torch.dtensor import is_sharded as is_sharded
from compiled_optim._torch.dtensor import local as local

# A device mesh and one of its dimensions.
_Axis = tuple[Any, int]


def placed_like(param: Any, tensor: Any) -> bool:
    if not (is_sharded(param) and is_sharded(tensor)):
        return is_sharded(param) == is_sharded(tensor)
    return tensor.placements == param.placements and tensor.device_mesh == param.device_mesh


def aligned(param: Any, grad: Any) -> Tensor:
    """The gradient placed as its parameter is. Under tensor parallelism it can be a sum still to be made."""
    if is_sharded(param) and is_sharded(grad) and grad.placements != param.placements:
        return grad.redistribute(param.device_mesh, param.placements)
    return grad


def local_row(row: Sequence[Any]) -> tuple[Any, ...]:
    """This rank's part of a parameter, its gradient and its state. Unchanged if they do not line up."""
    if not is_sharded(row[0]):
        return tuple(row)
    param, *rest = row[0], aligned(row[0], row[1]), *row[2:]
    # State with a shape of its own is a plain tensor.
    shared = [rest[0], *[tensor for tensor in rest[1:] if is_sharded(tensor)]]
    if not all(placed_like(param, tensor) and tensor.shape == param.shape for tensor in shared):
        return tuple(row)
    return tuple(local(tensor) for tensor in (param, *rest))


def spread_like(model: Any, part: Tensor) -> Tensor:
    """The inverse of `local`."""
    if not is_sharded(model):
        return part
    from torch.distributed.tensor import DTensor

    options = {"run_check": False, "shape": model.shape, "stride": model.stride()}
    return DTensor.from_local(part, model.device_mesh, model.placements, **options)


def global_norm(grads: list[Any], norm: Callable[[list[Tensor]], Tensor], order: float) -> Tensor:
    """`norm` over all ranks' shards, with each replica counted once. For `inf` it is an upper bound."""
    if not any(is_sharded(grad) for grad in grads):
        return norm(grads)
    # Lists, since older releases of Dynamo cannot hash a mesh.
    left, parts = [(_split_axes(grad), local(grad)) for grad in map(_summed, grads)], []
    while left:
        axes = left[0][0]
        part = norm([tensor for own, tensor in left if own == axes])
        left = [(own, tensor) for own, tensor in left if own != axes]
        # Ranks may have summed in different precisions, and not every device can reduce fp64.
        on_host = all(mesh.device_type == "cpu" for mesh, _ in axes) and part.is_cpu
        part = part.to(torch.float64 if on_host else torch.float32)
        parts.append(_reduced(part * part if order == 2 else part, "sum", axes).to(part.device))
    total = torch.stack([part.to(parts[0]) for part in parts]).sum()
    return total.sqrt() if order == 2 else total


def global_flag(flag: Tensor, grads: list[Tensor]) -> Tensor:
    """1 if `flag` is 1 on any rank that holds another part of one of `grads`."""
    return _reduced(flag, "max", dict.fromkeys(axis for grad in grads for axis in _split_axes(grad)))


def _summed(grad: Any) -> Tensor:
    """Reduce a Partial gradient first: the norm of a sum is not a function of its terms' norms."""
    if not is_sharded(grad) or not any(placement.is_partial() for placement in grad.placements):
        return grad
    from torch.distributed.tensor import Replicate

    return grad.redistribute(placements=[Replicate() if p.is_partial() else p for p in grad.placements])


def _split_axes(tensor: Any) -> tuple[_Axis, ...]:
    placements = tensor.placements if is_sharded(tensor) else ()
    return tuple((tensor.device_mesh, i) for i, p in enumerate(placements) if not p.is_replicate())


def _reduced(value: Tensor, op: str, axes: Iterable[_Axis]) -> Tensor:
    for mesh, dim in axes:
        value = all_reduce(value.to(mesh.device_type), op, mesh, dim)
    return value
