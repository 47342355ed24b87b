"""What targets share for a bucket whose formula is a sequence of stages."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from compiled_optim.ir.kernel import Kernel, positions_if
from compiled_optim.ir.stages import Grid
from compiled_optim.ir.whole_ops import BLOCK, spelled_out
from compiled_optim.passes.kernel.stage_formula import Stages
from compiled_optim.passes.kernel.staged_update import InBatches
from compiled_optim.targets.base import Bucket, TargetError, flat


def on_grid(bucket: Bucket) -> list[list[Tensor]]:
    """The bucket's columns, viewed on their grids so that they broadcast. Unchanged if it has no stages."""
    formula = bucket.key.formula
    if not isinstance(formula, Stages | InBatches):
        return bucket.columns
    if isinstance(formula, InBatches):
        values, as_they_are = formula.update.values, (*bucket.key.blocked, *formula.update.state)
    else:
        values, as_they_are = formula.values, bucket.key.blocked
    return [
        column
        if index in as_they_are
        else [flat(t).view(grid.shape_of(value.extent)) for t, grid in zip(column, bucket.grids, strict=True)]
        for index, (column, value) in enumerate(zip(bucket.columns, values, strict=False))
    ]


def needs_whole_blocks(stages: Stages) -> bool:
    return any(stage.key.blocked and stages.walks_rows(stage) for stage in stages.stages)


def require_whole_blocks(stages: Stages, grids: Sequence[Grid]) -> None:
    """Raise if a kernel walks rows of int8 state that do not each start at a block."""
    if needs_whole_blocks(stages) and any(m * rows > 1 and columns % BLOCK for m, rows, columns in grids):
        raise TargetError(
            f"int8 state with a reduction over rows needs their length to be a multiple of {BLOCK}"
        )


@dataclass(frozen=True, eq=False)
class Chained:
    """A sequence of stages as one graph, with a `Kernel`'s interface.

    Each kernel is of a `broadcasting_key`.
    """

    stages: Stages
    kernels: tuple[Kernel, ...]
    positioned = False

    @functools.cached_property
    def scalars(self) -> tuple[int, ...]:
        return tuple(sorted({index for kernel in self.kernels for index in kernel.scalars}))

    @property
    def operands(self) -> range:
        return range(self.stages.operand_count)

    @functools.cached_property
    def coefficient_nodes(self) -> list[Node]:
        return [node for kernel in self.kernels for node in kernel.coefficient_nodes]

    @functools.cached_property
    def prologue(self) -> GraphModule:
        return joined_prologue(self.scalars, [(kernel.prologue, kernel.scalars) for kernel in self.kernels])

    def update(self, *inputs: Any) -> dict[int, Tensor]:
        """Takes the coefficients, and then a row on its grid."""
        given = iter(inputs)
        coefficients = [[next(given) for _ in kernel.coefficient_nodes] for kernel in self.kernels]

        def call(index: int, tensors: list[Tensor]) -> Any:
            kernel = self.kernels[index]
            row = *(tensors[k] for k in kernel.operands), *positions_if(kernel.positioned, tensors)
            return spelled_out(kernel.body)(*coefficients[index], *row)

        return self.stages.run(list(given), call)


chained = functools.cache(Chained)


def joined_prologue(
    scalars: Sequence[int], parts: Sequence[tuple[GraphModule, Sequence[int]]]
) -> GraphModule:
    """One module for several prologues, each given with the scalars that it takes."""
    graph, results = Graph(), list[Any]()
    inputs = {index: graph.placeholder(f"scalar{index}") for index in scalars}
    for prologue, taken in parts:
        copies = {}
        for node, index in zip(prologue.graph.find_nodes(op="placeholder"), taken, strict=True):
            copies[node], inputs[index].meta = inputs[index], dict(node.meta)
        results += graph.graph_copy(prologue.graph, copies)  # type: ignore[arg-type]
    graph.output(tuple(results))
    return GraphModule({}, graph)


def bodies_of(kernel: Any) -> tuple[Kernel, ...]:
    return (kernel,) if isinstance(kernel, Kernel) else kernel.kernels


def update_of(kernel: Kernel | Chained) -> Any:
    """A function of the coefficients, the operands and any positions, in torch ops."""
    return kernel.update if isinstance(kernel, Chained) else spelled_out(kernel.body)
