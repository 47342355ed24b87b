"""How a stage's kernel sees a tensor, and the values that are smaller than it."""

import enum
from typing import NamedTuple


class Extent(enum.Enum):
    """What a value has one number for."""

    TENSOR = enum.auto()
    ROW = enum.auto()
    COLUMN = enum.auto()
    ELEMENT = enum.auto()


class Grid(NamedTuple):
    """A tensor's memory as a stack of matrices."""

    matrices: int
    rows: int
    columns: int

    def shape_of(self, extent: Extent) -> tuple[int, ...]:
        return tuple([1 if dim in REDUCED[extent] else size for dim, size in enumerate(self)])


# The dimensions of a grid along which a value does not change.
REDUCED = {Extent.TENSOR: (0, 1, 2), Extent.ROW: (2,), Extent.COLUMN: (1,), Extent.ELEMENT: ()}


class Reduction(NamedTuple):
    # "sum" or "max".
    op: str
    extent: Extent

    @property
    def identity(self) -> float:
        return 0.0 if self.op == "sum" else float("-inf")
