"""A kind of update before and after compilation."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.fx import GraphModule, Node

# Values that stay on a device are never read back, so a scalar may be a 0-d tensor.
Scalar = float | torch.Tensor
Row = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Update:
    """One tensor's update. Equal updates share their compiled code, so `formula` compares by value.

    `formula(*scalars, *operands)` takes fp64 0-d tensors, then tensors of one shape, and writes
    the operands at the positions in `writes`.
    """

    formula: Callable[..., None]
    scalar_count: int
    dtypes: tuple[torch.dtype, ...]
    writes: tuple[int, ...]

    def __str__(self) -> str:
        names = dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in self.dtypes)
        return f"{self.formula} on {'/'.join(names)}"


@dataclass(frozen=True)
class PassReport:
    """What one pass did, and the graph that it left."""

    name: str
    matches: int
    graph: str


@dataclass(frozen=True, eq=False)
class Kernel:
    """An update split into work done once per tensor and work done per element.

    `prologue(*scalars)` returns the coefficients, and `body(*coefficients, *operands)` ends by copying
    its results into operands. Both take their inputs in order of first use, so that the code does not
    depend on how the update was spelled; `scalars` and `operands` give the update's position for each.
    """

    prologue: GraphModule
    body: GraphModule
    scalars: tuple[int, ...]
    operands: tuple[int, ...]
    reports: tuple[PassReport, ...]

    @property
    def coefficient_nodes(self) -> list[Node]:
        return self.body.graph.find_nodes(op="placeholder")[: -len(self.operands)]

    @property
    def operand_nodes(self) -> list[Node]:
        return self.body.graph.find_nodes(op="placeholder")[-len(self.operands) :]
