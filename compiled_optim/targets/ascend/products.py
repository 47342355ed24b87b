"""An update's stages with torch's ops between them, such as matrix products, as part of one GE graph."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from compiled_optim._torch.tracing import FakeTensorMode, isolated, no_autocast
from compiled_optim.ir.kernel import Kernel, Row
from compiled_optim.ir.whole_ops import spelled_out
from compiled_optim.passes.analysis.nodes import value_of
from compiled_optim.passes.ascend.decompose_for_torchair import decompose_for_torchair
from compiled_optim.passes.ascend.decompose_unconverted import decompose_unconverted
from compiled_optim.passes.kernel.staged_update import Between, InBatches, Run, aligned, on_device, over_rows
from compiled_optim.passes.splice import trace
from compiled_optim.targets.ascend.bridge import converts, lower
from compiled_optim.targets.ascend.device import on_graph_device
from compiled_optim.targets.base import MismatchError
from compiled_optim.targets.reductions import Chained, joined_prologue

# Relative to a result's norm. It only has to find an op that converts wrongly. fp16 products of a thin matrix
# differ by 2%.
_TOLERANCE = 0.1


class WrongProducts(MismatchError):
    """The graph of torch's ops did not give what the ops give."""


@dataclass(frozen=True, eq=False)
class WithProducts:
    """Stages and torch's ops on a batch of rows, with a `Kernel`'s interface.

    `chains` has each run of stages.
    """

    formula: InBatches
    chains: tuple[Chained, ...]
    device: torch.device
    _traces: dict[tuple[Between, int], GraphModule] = field(default_factory=dict)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple([kernel for chain in self.chains for kernel in chain.kernels])

    @property
    def operands(self) -> range:
        return range(len(self.formula.update.key.dtypes))

    @functools.cached_property
    def scalars(self) -> tuple[int, ...]:
        return tuple(range(self.formula.update.key.scalar_count + len(self.formula.update.sizes)))

    @functools.cached_property
    def prologue(self) -> GraphModule:
        parts, for_torch = (
            [(chain.prologue, chain.scalars) for chain in self.chains],
            self.formula.update.prologue,
        )
        return joined_prologue(
            self.scalars, parts if for_torch is None else [*parts, (for_torch, self.scalars)]
        )

    @functools.cached_property
    def coefficient_nodes(self) -> list[Node]:
        prologue: Any = self.formula.update.prologue
        for_torch = () if prologue is None else prologue.graph.output_node().args[0]
        return [*(node for chain in self.chains for node in chain.coefficient_nodes), *for_torch]

    @functools.cached_property
    def nodes_per_batch(self) -> int:
        return sum(len(self._in_graph(work, 1).graph.nodes) for work in self._for_torch)

    @property
    def _for_torch(self) -> list[Between]:
        return [work for work in self.formula.update.runs if isinstance(work, Between)]

    def update(self, coefficients: Sequence[Sequence[Tensor]], rows: Sequence[Row]) -> list[Tensor]:
        """Update rows on their grids, each with its coefficients. Returns what torch's last ops gave."""
        update, shape, count = self.formula.update, self.formula.shape, len(rows)
        grid, chains, first = update.grid(shape), iter(self.chains), 0
        values = [dict(enumerate(row)) for row in rows]
        stacks = {node: [row[index] for row in rows] for index, (node, _) in update.state.items()}
        for index, node in enumerate(update.coefficients, -len(update.coefficients)):
            is_mask = value_of(node).dtype == torch.bool
            stacks[node] = [given[index] != 0 if is_mask else given[index] for given in coefficients]
        nodes = {node: torch.stack(entries) for node, entries in stacks.items()}
        results: list[Tensor] = []

        def fetch(node: Node) -> Tensor:
            if node not in nodes:
                nodes[node] = update.as_node(
                    torch.stack([row_values[update.torch_inputs[node]] for row_values in values]), node
                )
            return nodes[node]

        for run in update.runs:
            if isinstance(run, Run):
                last = first + len((chain := next(chains)).coefficient_nodes)
                for row_values, numbers in zip(values, coefficients, strict=True):
                    found = chain.update(*numbers[first:last], *map(row_values.get, run.values))
                    row_values.update({value: found[index] for index, value in enumerate(run.values)})
                first = last
            elif isinstance(run, Between):
                results = self._in_graph(run, count)(*map(fetch, run.inputs))
                nodes.update(zip(run.outputs, results, strict=True))
                for node, value in run.gives.items():
                    extent, dtype = update.values[value]
                    stack = aligned(nodes[node], len(shape)).expand(count, *update.shape_of(value, shape))
                    entries = stack.to(dtype).reshape(count, *grid.shape_of(extent)).unbind()
                    for row_values, entry in zip(values, entries, strict=True):
                        row_values[value] = entry
        for index, (_, new) in update.state.items():
            for row, entry in zip(rows, () if new is None else fetch(new).unbind(), strict=False):
                row[index].copy_(entry.reshape(row[index].shape))
        return results

    def _stack_like(self, node: Node, count: int) -> Tensor:
        dtype = self.formula.update.dtype_of(node)
        return torch.empty(count, *value_of(node).shape, dtype=dtype, device=self.device)

    def _in_graph(self, work: Between, count: int) -> GraphModule:
        """`work` as convertible ops on `count` rows.

        `vmap` goes first, since our whole ops batch in fewer nodes.
        """
        if (work, count) not in self._traces:
            on_device(work, self.device, self.formula.update.dtype)  # It is kept, and must hold no fakes.
            with isolated(), FakeTensorMode():
                stacks = [self._stack_like(node, count) for node in work.inputs]
                gm = trace(lambda *inputs: self._over_rows(work, inputs, count), stacks, functionalise=False)
                gm = self._traces[work, count] = trace(spelled_out(gm), stacks, functionalise=False)
                decompose_for_torchair(gm)
                decompose_unconverted(gm, converts)
            gm.recompile()
        return self._traces[work, count]

    def _over_rows(self, work: Between, inputs: Sequence[Tensor], count: int) -> list[Tensor]:
        return list(over_rows(work, inputs, count, self.device, self.formula.update.dtype))

    def check(self, config: Any) -> None:
        """Compare the graph of torch's ops with the ops themselves, on random values for one tensor."""
        generator = torch.Generator().manual_seed(0)
        for work in (work for work in self._for_torch if work.inputs and self.device.type != "meta"):
            inputs = [self._stack_like(node, 1) for node in work.inputs]
            for stack in inputs:
                values = torch.randn(stack.shape, generator=generator, dtype=torch.float32, device="cpu")
                # Anything smaller than the weight is likely to be a rate or a variance.
                stack.copy_(values if values.numel() >= math.prod(self.formula.shape) else values.sigmoid())
            with on_graph_device(self.device), no_autocast():
                results = lower(self._in_graph(work, 1), inputs, config)(*inputs)
                pairs = zip(results, self._over_rows(work, inputs, 1), strict=True)
            for found, expected in (
                [result.float().nan_to_num(1, 2, -2) for result in pair] for pair in pairs
            ):
                if not (found - expected).norm() <= _TOLERANCE * expected.norm():
                    raise WrongProducts(f"the GE graph of torch's ops in {self.formula} gave a wrong result")


@functools.cache
def with_products(
    formula: InBatches, chains: tuple[Chained, ...], device: torch.device, config: Any
) -> WithProducts:
    """Raises if torchair does not convert one of torch's ops, or gets it wrong."""
    (kernel := WithProducts(formula, chains, device)).check(config)
    return kernel
