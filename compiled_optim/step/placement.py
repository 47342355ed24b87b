"""Where a tensor's parts lie among the ranks, and the collectives that its stages need."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from compiled_optim._torch.dtensor import is_sharded, local, local_start
from compiled_optim.state import collectives
from compiled_optim.state.shards import FLAT_PARTS


class Placement(NamedTuple):
    # This rank's part: its first index and its size in each dimension.
    part: tuple[tuple[int, int], ...]
    # The groups of ranks that hold different parts.
    groups: tuple[Any, ...]
    # The ranks that share out the work on whole tensors.
    workers: Any
    # The dimension that `workers` have cut into chunks, if that is all that was done to the tensor.
    chunked: int | None = None
    placements: Any = None
    # The whole shape. It makes all ranks choose the same buckets, however unevenly tensors are sharded.
    shape: tuple[int, ...] = ()

    def local_part(self, stack: Tensor) -> Tensor:
        """This rank's part of a stack of values, each of whose dimensions has the whole size or 1."""
        for dim, (start, size) in enumerate(self.part, 1):
            if stack.shape[dim] > 1:
                stack = stack.narrow(dim, start if size else 0, size)
        return stack

    def share(self, count: int, rank: int | None = None) -> slice:
        """Which of `count` tensors the worker `rank` takes. By default, this rank."""
        each = -(-count // self.workers.size())
        start = each * (self.workers.rank() if rank is None else rank)
        return slice(min(start, count), min(start + each, count))

    def to_workers(self, parts: Tensor, shape: Sequence[int]) -> Tensor:
        """Exchange this rank's shard of every tensor for the whole tensors of its `share`."""
        shares = [self.share(len(parts), rank) for rank in range(self.workers.size())]
        my_share = shares[self.workers.rank()]
        if self.chunked is None:
            whole = parts
            if self.groups:
                self.local_part(whole := parts.new_zeros(len(parts), *shape)).copy_(parts)
                reduce_together([("sum", whole, self.groups)])
            return whole[my_share]
        shapes = [(my_share.stop - my_share.start, *chunk) for chunk in self._chunks(shape)]
        return torch.cat(self._exchange([parts[share] for share in shares], shapes), 1 + self.chunked)

    def from_workers(self, whole: Tensor, count: int) -> Tensor:
        """The inverse of `to_workers`, for `count` tensors in all."""
        if self.chunked is None:
            return self.local_part(self.to_all(whole, count))
        shares = [self.share(count, rank) for rank in range(self.workers.size())]
        chunks = self._chunks(whole.shape[1:])
        sent = whole.split([chunk[self.chunked] for chunk in chunks], 1 + self.chunked)
        shapes = [(share.stop - share.start, *chunks[self.workers.rank()]) for share in shares]
        return torch.cat(self._exchange(sent, shapes))

    def to_all(self, values: Tensor, count: int) -> Tensor:
        """Gather the values of each worker's `share` into those of all `count` tensors."""
        padded = values.new_zeros(self.share(count, 0).stop, *values.shape[1:])
        padded[: len(values)] = values
        return collectives.all_gather(padded, self.workers).flatten(0, 1)[:count]

    def _chunks(self, shape: Sequence[int]) -> list[tuple[int, ...]]:
        assert self.chunked is not None
        shares = [self.share(shape[self.chunked], rank) for rank in range(self.workers.size())]
        return [
            (*shape[: self.chunked], share.stop - share.start, *shape[self.chunked + 1 :]) for share in shares
        ]

    def _exchange(self, sent: Sequence[Tensor], shapes: list[tuple[int, ...]]) -> list[Tensor]:
        sizes, flat = list(map(math.prod, shapes)), torch.cat([tensor.reshape(-1) for tensor in sent])
        received = collectives.all_to_all(flat, [tensor.numel() for tensor in sent], sizes, self.workers)
        return [piece.view(shape) for piece, shape in zip(received.split(sizes), shapes, strict=True)]


def placement_of(param: Any, replicas: Any) -> Placement | None:
    """A parameter's placement, or None if no other rank is involved.

    `replicas` holds plain tensors' copies.
    """
    if (flat := FLAT_PARTS.get(param)) is not None:
        # `flat.place` gives each parameter a separate bucket: parts that are equal on one rank may differ on
        # another.
        return Placement(((flat.start, param.numel()),), (flat.group,), flat.group, None, flat.place)
    shape, start, groups, cuts = tuple(local(param).shape), [0] * param.dim(), [], []
    if is_sharded(param):
        from torch.distributed.tensor import Shard

        mesh = param.device_mesh
        cuts = [
            (axis, placement)
            for axis, placement in enumerate(param.placements)
            if not placement.is_replicate() and mesh.size(axis) > 1
        ]
        groups, start = [mesh.get_group(axis) for axis, _ in cuts], list(local_start(param))
        replicas = groups[0] if groups else max(mesh.get_all_groups(), key=dist.get_world_size)
    if replicas is None or not shape:
        return None
    chunked = cuts[0][1].dim % len(shape) if len(cuts) == 1 and type(cuts[0][1]) is Shard else None
    return Placement(
        tuple(zip(start, shape, strict=True)),
        tuple(groups),
        replicas,
        chunked,
        tuple(cuts),
        tuple(param.shape),
    )


def reduce_together(requests: Iterable[tuple[str, Tensor, tuple[Any, ...]]]) -> None:
    """All-reduce each (op, tensor, groups) in place. Those with the same op and groups share a collective."""
    alike: dict[tuple[Any, ...], list[Tensor]] = {}
    for op, tensor, groups in requests:
        alike.setdefault((op, groups, tensor.device), []).append(tensor)
    for (op, groups, _), tensors in alike.items():
        flat = torch.cat([tensor.view(-1) for tensor in tensors])
        for group in groups:
            collectives.all_reduce(flat, op, group)
        torch._foreach_copy_([t.view(-1) for t in tensors], flat.split([t.numel() for t in tensors]))
