"""The grid on which stages see a tensor, and the values that they pass to each other."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

Shape = tuple[int, ...]
# "rows", "columns", "tensor", or a function of the weight's shape.
StateShape = str | Callable[[Shape], Sequence[int]]


class Extent(enum.IntEnum):
    """Whether a value has one number per tensor, matrix, row, column or element.

    A value can be broadcast only to a later extent.
    """

    TENSOR = 0
    MATRIX = 1
    ROW = 2
    COLUMN = 3
    ELEMENT = 4


# The dimensions of a grid along which a value does not change.
REDUCED = {
    Extent.TENSOR: (0, 1, 2),
    Extent.MATRIX: (1, 2),
    Extent.ROW: (2,),
    Extent.COLUMN: (1,),
    Extent.ELEMENT: (),
}


class Grid(NamedTuple):
    """A tensor's memory as a stack of matrices."""

    matrices: int
    rows: int
    columns: int

    def shape_of(self, extent: Extent) -> "Grid":
        return Grid(*[1 if dim in REDUCED[extent] else size for dim, size in enumerate(self)])

    def count_of(self, extent: Extent) -> int:
        return math.prod(self.shape_of(extent))


class Value(NamedTuple):
    """An operand of the update or an intermediate result, which stages read or write for each tensor."""

    extent: Extent
    dtype: torch.dtype


class Result(NamedTuple):
    """How an output of a stage is reduced, and the index of the value that receives it."""

    # "sum", "max", or "store" to keep it as it is.
    op: str
    value: int

    @property
    def identity(self) -> float:
        return 0.0 if self.op == "sum" else -math.inf


def any_vector(shape: Shape) -> Shape | None:
    """The stand-in shape of an update that only reduces whole tensors: one vector serves all shapes."""
    return stand_in_shape(1)


def stand_in_shape(rank: int, variant: int = 0) -> Shape | None:
    """A shape of distinct primes, so that dimensions cannot be confused. None if the rank is too high."""
    primes = (101, 103, 107, 109, 113, 127, 131, 137, 139)
    return primes[variant : variant + rank] if rank < len(primes) else None
