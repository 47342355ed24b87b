"""DTensors and other shards, of which a kernel takes only this rank's part."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from compiled_optim._torch.dtensor import dtensor_like
from compiled_optim._torch.dtensor import is_sharded as is_sharded
from compiled_optim._torch.dtensor import local as local


class FlatPart(NamedTuple):
    """Where a plain parameter lies in a flattened weight, of which other ranks hold the rest."""

    name: str
    start: int
    size: int
    group: Any
    # Its position in the optimizer.
    place: int


# From such parameters to their `FlatPart`s.
FLAT_PARTS = WeakIdKeyDictionary()


def placed_like(param: Any, tensor: Any) -> bool:
    if not (is_sharded(param) and is_sharded(tensor)):
        return is_sharded(param) == is_sharded(tensor)
    return tensor.placements == param.placements and tensor.device_mesh == param.device_mesh


def aligned(param: Any, grad: Any) -> Tensor:
    """The gradient, redistributed to its parameter's placements.

    Under tensor parallelism it may be Partial.
    """
    if is_sharded(param) and is_sharded(grad) and grad.placements != param.placements:
        return grad.redistribute(param.device_mesh, param.placements)
    return grad


def local_row(row: Sequence[Any]) -> tuple[Any, ...]:
    """This rank's part of a parameter, its gradient and its state. Unchanged if they do not line up."""
    if not is_sharded(row[0]):
        return tuple(row)
    param, *rest = row[0], aligned(row[0], row[1]), *row[2:]
    # State with another shape is a plain tensor.
    shared = [rest[0], *[tensor for tensor in rest[1:] if is_sharded(tensor)]]
    if not all(placed_like(param, tensor) and tensor.shape == param.shape for tensor in shared):
        return tuple(row)
    return tuple(local(tensor) for tensor in (param, *rest))


def spread_like(model: Any, part: Tensor) -> Tensor:
    """The inverse of `local`: wrap `part` in a DTensor like `model`, if `model` is one."""
    if not is_sharded(model):
        return part
    if part.device.type != model.device_mesh.device_type:  # `from_local` would move an offloaded shard.
        return dtensor_like(model, part)
    from torch.distributed.tensor import DTensor

    options = {"run_check": False, "shape": model.shape, "stride": model.stride()}
    return DTensor.from_local(part, model.device_mesh, model.placements, **options)


def whole_shape(param: Tensor) -> tuple[int, ...]:
    return (FLAT_PARTS[param].size,) if param in FLAT_PARTS else tuple(param.shape)
