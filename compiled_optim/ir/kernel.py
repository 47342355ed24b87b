"""`KernelKey` names an update, and `Kernel` is that update after tracing and the passes."""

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
    """A kernel's optional last input, as a tuple: the `positions` of its largest operand."""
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
    # Values for the first-use check, by position, for scalars that cannot be an arbitrary fraction.
    examples: dict[int, float] = field(default_factory=dict, compare=False)
    # Operands with one value for each block of elements.
    blocked: tuple[int, ...] = ()
    # Set if the formula is not element-wise, and has to be split into stages. It maps a weight's shape to the
    # shape on which to trace those stages, or to None if the formula depends on the real sizes.
    stand_in: Callable[[Shape], Shape | None] | None = field(default=None, compare=False)
    # With a `stand_in`: each operand that has another shape, as (index, function of the weight's shape).
    small: tuple[tuple[int, Callable[[Shape], Shape]], ...] = field(default=(), compare=False)

    @property
    def reduces(self) -> bool:
        return self.stand_in is not None

    @property
    def unlike(self) -> tuple[int, ...]:
        """The indices of the operands whose shape is not the weight's."""
        return (*self.blocked, *dict(self.small))

    @property
    def keeps_0d(self) -> bool:
        """Whether a 0-d weight must stay 0-d, because the formula treats it differently from a vector."""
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
    """How a kernel advances scalar state in a device's memory, such as step counts.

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
