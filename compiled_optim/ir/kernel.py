"""A kind of update before and after compilation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compiled_optim.ir.stages import Shape

# Values that stay on a device are never read back, so a scalar may be a 0-d tensor.
Scalar = float | torch.Tensor
Row = tuple[torch.Tensor, ...]


def positions(like: torch.Tensor, start: int = 0) -> torch.Tensor:
    """Each element's place in memory order, as int32. Only the lowest 30 bits count."""
    start %= 1 << 30
    flat = torch.arange(start, start + like.numel(), dtype=torch.int32, device=like.device)
    if like.dim() == 1:
        return flat
    return (
        flat.view(like.shape)
        if like.is_contiguous()
        else flat.as_strided(like.shape, torch.empty_like(like).stride())
    )


def positions_if(is_positioned: bool, tensors: Sequence[torch.Tensor], start: int = 0) -> Row:
    """What follows a kernel's operands: the positions of the largest, or nothing."""
    return (positions(max(tensors, key=torch.Tensor.numel), start),) if is_positioned else ()


@dataclass(frozen=True)
class KernelKey:
    """One tensor's update. Equal updates share their compiled code, so `formula` compares by value.

    `formula(*scalars, *operands)` takes fp64 0-d tensors, then tensors of one shape, and writes
    the operands whose indices are in `writes`.
    """

    formula: Callable[..., Any]
    scalar_count: int
    dtypes: tuple[torch.dtype, ...]
    writes: tuple[int, ...]
    # Whether the formula takes one more tensor, which the target supplies: see `positions`.
    positioned: bool = False
    # For trying the kernel out: by position, a value for each scalar that not just any fraction suits.
    examples: dict[int, float] = field(default_factory=dict, compare=False)
    # Operands with one value for each block of elements.
    blocked: tuple[int, ...] = ()
    # Set if the formula is not element-wise, and has to be split into stages. From a weight's shape to one
    # whose stages serve it too, or to None if the formula depends on the sizes.
    stand_in: Callable[[Shape], Shape | None] | None = field(default=None, compare=False)
    # With a `stand_in`: the operands that have another shape, by index, as functions of the weight's.
    small: tuple[tuple[int, Callable[[Shape], Shape]], ...] = field(default=(), compare=False)

    @property
    def reduces(self) -> bool:
        return self.stand_in is not None

    @property
    def unlike(self) -> tuple[int, ...]:
        """The operands that do not have the weight's shape."""
        return (*self.blocked, *dict(self.small))

    @property
    def keeps_0d(self) -> bool:
        """Whether the formula can tell a 0-d weight from one with a dimension."""
        return self.stand_in is not None and not self.stand_in(())

    def __post_init__(self) -> None:
        # Each step looks its keys up, and hashing a formula anew costs as much as updating a small tensor.
        vars(self)["_hash"] = hash((self.formula, self.dtypes))

    def __hash__(self) -> int:
        return vars(self)["_hash"]

    def __str__(self) -> str:
        names = dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in self.dtypes)
        return f"{self.formula} on {'/'.join(names)}"


@dataclass(frozen=True, eq=False)
class Advance:
    """Scalar state that a kernel reads from a device's memory and moves on by one step, such as counts.

    `formula(*scalars)` returns each cell's next value.
    """

    formula: Callable[..., Any]
    # For each one-element tensor of a row: which of the update's scalars it holds, and its dtype.
    cells: tuple[tuple[int, torch.dtype], ...]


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
    # Whether the body takes `positions` after its operands.
    positioned: bool = False
    # As in the key.
    blocked: tuple[int, ...] = ()

    @property
    def coefficient_nodes(self) -> list[Node]:
        return self.body.graph.find_nodes(op="placeholder")[: -len(self.operands) - self.positioned]

    @property
    def operand_nodes(self) -> list[Node]:
        return self.body.graph.find_nodes(op="placeholder")[len(self.coefficient_nodes) :][
            : len(self.operands)
        ]

    @property
    def blocked_nodes(self) -> list[Node]:
        pairs = zip(self.operands, self.operand_nodes, strict=True)
        return [node for index, node in pairs if index in self.blocked]

    @property
    def position_node(self) -> Node | None:
        return self.body.graph.find_nodes(op="placeholder")[-1] if self.positioned else None

    @property
    def result_nodes(self) -> list[Node]:
        return list(self.body.graph.output_node().args[0] or ())  # type: ignore[arg-type]
