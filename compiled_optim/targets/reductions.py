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
from compiled_optim.passes.kernel.stage_formula import Stages, stages_of
from compiled_optim.targets.base import Bucket, TargetError, flat


def on_grid(bucket: Bucket) -> list[list[Tensor]]:
    """The bucket's columns, viewed so that they broadcast. Without stages, they are as they were."""
    if (stages := stages_of(bucket.key)) is None:
        return bucket.columns
    return [
        column
        if index in bucket.key.blocked
        else [flat(t).view(grid.shape_of(value.extent)) for t, grid in zip(column, bucket.grids, strict=True)]
        for index, (column, value) in enumerate(zip(bucket.columns, stages.values, strict=False))
    ]


def needs_whole_blocks(stages: Stages) -> bool:
    return any(stage.key.blocked and stages.walks_rows(stage) for stage in stages.stages)


def require_whole_blocks(stages: Stages, grids: Sequence[Grid]) -> None:
    """A kernel that walks rows needs each to start a block."""
    if needs_whole_blocks(stages) and any(m * rows > 1 and columns % BLOCK for m, rows, columns in grids):
        raise TargetError(
            f"int8 state with a reduction over rows needs their length to be a multiple of {BLOCK}"
        )


@dataclass(frozen=True, eq=False)
class Chained:
    """Stages in one graph, to be used like a `Kernel`. Each kernel is that of a `broadcasting_key`."""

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
        graph, results = Graph(), list[Any]()
        inputs = {index: graph.placeholder(f"scalar{index}") for index in self.scalars}
        for kernel in self.kernels:
            pairs = zip(kernel.prologue.graph.find_nodes(op="placeholder"), kernel.scalars, strict=True)
            copies = {}
            for node, index in pairs:
                copies[node], inputs[index].meta = inputs[index], dict(node.meta)
            results += graph.graph_copy(kernel.prologue.graph, copies)  # type: ignore[arg-type]
        graph.output(tuple(results))
        return GraphModule({}, graph)

    def update(self, *inputs: Tensor) -> None:
        """Takes the coefficients, and then a row on its grid."""
        given = iter(inputs)
        coefficients = [[next(given) for _ in kernel.coefficient_nodes] for kernel in self.kernels]

        def call(index: int, tensors: list[Tensor]) -> Any:
            kernel = self.kernels[index]
            row = *(tensors[k] for k in kernel.operands), *positions_if(kernel.positioned, tensors)
            return spelled_out(kernel.body)(*coefficients[index], *row)

        self.stages.run(list(given), call)


chained = functools.cache(Chained)


def bodies_of(kernel: Kernel | Chained) -> tuple[Kernel, ...]:
    return kernel.kernels if isinstance(kernel, Chained) else (kernel,)


def update_of(kernel: Kernel | Chained) -> Any:
    """A function of the coefficients, the operands and any positions, in torch ops."""
    return kernel.update if isinstance(kernel, Chained) else spelled_out(kernel.body)
