"""Access to a DTensor's local shard, and an all-reduce that can be traced."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

_PLAIN = (Tensor, torch.nn.Parameter)
# For DTensors only. If two have an equal `spread_of`, their shards line up.
spread_of = attrgetter("_spec.placements", "_spec.mesh", "_spec.tensor_meta.shape")
shard_of = attrgetter("_local_tensor")


def is_sharded(tensor: Any) -> bool:
    """Whether it is a DTensor. This avoids importing torch.distributed.tensor, which takes a second."""
    return type(tensor) not in _PLAIN and hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> Tensor:
    return tensor._local_tensor if is_sharded(tensor) else tensor


def local_columns(columns: list[list[Any]]) -> list[list[Tensor]] | None:
    """The local shards, or None unless all are DTensors and each row shares a mesh, placement and shape."""
    if not is_sharded(columns[0][0]) or any(
        set(map(type, column)) != {type(columns[0][0])} for column in columns
    ):
        return None
    first, *others = (list(map(spread_of, column)) for column in columns)
    if any(other != first for other in others):
        return None
    return [list(map(shard_of, column)) for column in columns]


def dtensor_like(model: Any, part: Tensor) -> Tensor:
    """A DTensor placed like `model`, whose local shard is `part`. The shard stays on its device."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    meta = TensorMeta(model.shape, model.stride(), part.dtype)
    spec = DTensorSpec(model.device_mesh, model.placements, meta)
    return DTensor(part.detach(), spec, requires_grad=False)


def all_reduce(value: Tensor, op: str, axis: Any) -> Tensor:
    """`axis` is a process group, or a mesh and one of its dimensions."""
    from torch.distributed import _functional_collectives as collectives

    return collectives.wait_tensor(collectives.all_reduce(value, op, axis))


def local_start(tensor: Any) -> tuple[int, ...]:
    """The index of this rank's first element in the whole tensor."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return tuple(
        compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]
    )
