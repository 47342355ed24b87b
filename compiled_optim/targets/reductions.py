"""A stage's broadcasts and reductions as torch ops, and the last step of those that kernels begin."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir.kernel import KernelKey, Row
from compiled_optim.ir.stages import REDUCED, Grid, Reduction
from compiled_optim.ir.whole_ops import BLOCK
from compiled_optim.passes.kernel.split_stages import ordered_sum
from compiled_optim.targets.base import Bucket, TargetError, flat


def on_grid(bucket: Bucket) -> list[list[Tensor]]:
    """The bucket's columns, viewed so that its `broadcast` operands broadcast."""
    shape: Any = bucket.grid or (-1,)
    return [
        column if index in bucket.key.blocked else [flat(tensor).view(shape) for tensor in column]
        for index, column in enumerate(bucket.columns)
    ]


def reduced(
    key: KernelKey, grid: Grid, values: Iterable[Tensor] | None, is_eager: bool = False
) -> list[Tensor]:
    """What a stage's formula has returned for one tensor, reduced as the key asks."""
    pairs = zip(values or (), key.reductions, strict=True)
    return [reduce(value.expand(grid), own, REDUCED[own.extent], is_eager) for value, own in pairs]


def reduce(values: Tensor, reduction: Reduction, dims: Sequence[int], is_eager: bool = True) -> Tensor:
    """It keeps the dimensions. Without `is_eager` it uses only ops that torchair converts."""
    if reduction.op == "sum":
        return (
            ordered_sum(values, dims, True)
            if is_eager and values.is_cpu
            else values.sum(list(dims), keepdim=True)
        )
    for dim in dims:
        values = values.max(dim, keepdim=True).values
    return values


def stacked(results: Iterable[Sequence[Tensor]]) -> Row:
    """From each tensor's reductions to a stack for each reduction."""
    return tuple(map(torch.stack, zip(*results, strict=True)))


def require_whole_blocks(bucket: Bucket) -> None:
    """A kernel that walks rows needs each to start a block."""
    assert bucket.grid is not None
    matrices, rows, columns = bucket.grid
    if bucket.key.blocked and matrices * rows > 1 and columns % BLOCK:
        raise TargetError(
            f"int8 state with a reduction over rows needs their length to be a multiple of {BLOCK}"
        )


def finished(key: KernelKey, partials: Sequence[Tensor]) -> list[Tensor]:
    """Each reduction, from a stack of grids that hold the results of a kernel's tiles."""
    pairs = zip(partials, key.reductions, strict=True)
    return [reduce(own, how, [1 + dim for dim in REDUCED[how.extent]]) for own, how in pairs]
