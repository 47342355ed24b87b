"""The mean of gradients over data-parallel ranks, in buckets: between graphs, or as nodes of one."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim._torch.ddp import graph_all_reduce
from compiled_optim.ir.cann_ops import COPY_AFTER
from compiled_optim.state.collectives import all_reduce


class Exchange(NamedTuple):
    """A graph's all-reduces, in the order in which they run."""

    group_name: str
    ranks: int
    # For each bucket, the places of its weights among the graph's inputs.
    buckets: tuple[tuple[int, ...], ...]


def in_buckets(params: Sequence[Tensor], most_bytes: int) -> Iterator[list[Tensor]]:
    """Group parameters into buckets, last first, as backward tends to finish them. No batch affects that."""
    filling: dict[Any, tuple[list[Tensor], int]] = {}
    for param in reversed(params):
        bucket, size = filling.pop(key := (param.device, grad_dtype(param)), ([], 0))
        bucket.append(param)
        if (size := size + param.numel() * key[1].itemsize) < most_bytes:
            filling[key] = bucket, size
        else:
            yield bucket
    yield from (bucket for bucket, _ in filling.values())


def grad_dtype(param: Tensor) -> torch.dtype:
    return getattr(param, "grad_dtype", None) or param.dtype


@torch.no_grad()
def average(bucket: list[Tensor], group: Any) -> None:
    """Replace each `.grad` by its mean. A gradient that no rank has stays None, as with unused parameters."""
    has = [param.grad is not None for param in bucket]
    grads = [torch.zeros_like(p, dtype=grad_dtype(p)) if p.grad is None else p.grad for p in bucket]
    # The flags travel with the values, and are read back only by a rank that lacks a gradient.
    flags = grads[0].new_ones(len(has)) if all(has) else grads[0].new_tensor(has)
    flat = _flat([*grads, flags]).div_(group.size())
    all_reduce(flat, "sum", group)
    *means, flags = _shaped_like([*grads, flags], flat)
    torch._foreach_copy_(grads, means)
    if not all(has):
        for param, grad, is_used in zip(bucket, grads, flags.tolist(), strict=True):
            param.grad = grad if is_used else None


def emit_averages(exchange: Exchange, grads: dict[int, Tensor]) -> dict[int, Tensor]:
    """Average the gradients in graph ops. With an empty group name, the all-reduces are left out."""
    means, earlier = dict(grads), list[Tensor]()
    for places in exchange.buckets:
        bucket = [grads[place] for place in places]
        ranks = bucket[0].new_full((), exchange.ranks)
        # GE orders only what depends on each other, and ranks that sorted the buckets differently would hang.
        flat = _flat(bucket) / (COPY_AFTER(ranks, earlier) if earlier else ranks)
        earlier = [graph_all_reduce(flat, exchange.group_name) if exchange.group_name else flat]
        means.update(zip(places, _shaped_like(bucket, earlier[0]), strict=True))
    return means


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _shaped_like(tensors: list[Tensor], flat: Tensor) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
