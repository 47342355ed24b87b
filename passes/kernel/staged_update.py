"""An update that has been split into stages, and the runs of them that a target takes at once."""

import copy
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from compiled_optim.ir.kernel import KernelKey, Scalar
from compiled_optim.ir.stages import Extent, Grid, Shape, Value
from compiled_optim.passes.analysis.extents import SUM, GridDims, shape_of
from compiled_optim.passes.analysis.nodes import is_scalar, value_of
from compiled_optim.passes.kernel.stage_formula import Stage, Stages, ordered_sum

# The value of each of an update's `conditions` in this step, or None if they are not known.
Decisions = tuple[bool, ...] | None


class Size(NamedTuple):
    """A scalar that depends on the weight's shape: a factor, times the sizes of some dimensions."""

    dims: tuple[int, ...]
    factor: float

    def of(self, shape: Shape) -> float:
        return float(self.factor * math.prod([shape[dim] for dim in self.dims if shape]))

    @property
    def example(self) -> float:
        return 64.0 if self.dims else float(self.factor)


@dataclass(frozen=True, eq=False)
class Between:
    """Ops that torch runs between stages, such as a matrix product, written for one tensor."""

    module: GraphModule
    inputs: list[Node]
    outputs: list[Node]
    # The nodes that the next stages read, each with the index of its value.
    gives: dict[Node, int]


class Total(NamedTuple):
    """A sum over all tensors of the optimizer. `term` and `total` are indices of values."""

    term: int
    total: int


class Run(NamedTuple):
    """Stages with nothing between them. `values` are the key's operands."""

    key: KernelKey
    values: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class StagedUpdate:
    """An update as a sequence of stages, torch's ops and totals.

    Its stages take the update's scalars and then `sizes`. Its first `values` are the update's operands.
    """

    key: KernelKey
    steps: tuple[Stage | Between | Total, ...]
    values: tuple[Value, ...]
    dims: GridDims
    sizes: tuple[Size, ...]
    # The remaining fields serve torch's ops. `prologue` computes `coefficients` from the scalars, in `dtype`.
    prologue: GraphModule | None
    coefficients: list[Node]
    dtype: torch.dtype
    # The nodes that torch's ops read from stages, each with the index of its value.
    torch_inputs: dict[Node, int]
    # The operands that no stage takes, by index: each one's node, and that of its new value.
    state: dict[int, tuple[Node, Node | None]]
    # The numbers that the update returns.
    outputs: list[Node]
    # From the scalars to the conditions, such as `step % 10 == 0`, on which some work depends.
    conditions: GraphModule | None

    def decide(self, scalars: Sequence[Scalar]) -> Decisions:
        """Evaluate `conditions`. None if there are none, or if they read a scalar that is on a device."""
        if self.conditions is None:
            return None
        pairs = zip(self.conditions.graph.find_nodes(op="placeholder"), scalars, strict=True)
        read = [value if node.users else 0.0 for node, value in pairs]
        if any(isinstance(value, Tensor) for value in read):
            return None
        return tuple(map(bool, self.conditions(*torch.tensor(read, dtype=torch.float64, device="cpu"))))

    def grid(self, shape: Shape) -> Grid:
        """A tensor's grid. Dimensions beyond the traced rank are columns: flat stages serve every rank."""
        first, second = self.dims[1].start, self.dims[2].start
        return Grid(math.prod(shape[:first]), math.prod(shape[first:second]), math.prod(shape[second:]))

    def shape_of(self, value: int, shape: Shape) -> Shape:
        dims = *self.dims[:2], range(self.dims[2].start, len(shape))  # As in `grid`.
        return shape_of(self.values[value].extent, shape, dims)

    def dtype_of(self, node: Node) -> torch.dtype:
        """The dtype in which torch's ops take a node."""
        dtype = value_of(node).dtype
        return self.dtype if is_scalar(node) and dtype == torch.float64 else dtype

    def as_node(self, stack: Tensor, node: Node) -> Tensor:
        """View a stack of one of `torch_inputs` in the shape and dtype that torch's ops expect."""
        shape, dtype = self._examples[node]
        return stack.view(stack.shape[0], *shape).to(dtype)

    @functools.cached_property
    def _examples(self) -> dict[Node, tuple[Shape, torch.dtype]]:
        return {node: (value_of(node).shape, self.dtype_of(node)) for node in self.torch_inputs}

    @functools.cached_property
    def needs_torch(self) -> bool:
        return bool(self.state) or any(isinstance(step, Between) for step in self.steps)

    @functools.cached_property
    def totals(self) -> int:
        return sum(isinstance(step, Total) for step in self.steps)

    @functools.cached_property
    def needs_row_major(self) -> bool:
        extents = {value.extent for value in self.values}
        return self.needs_torch or not extents <= {Extent.TENSOR, Extent.ELEMENT}

    @functools.cached_property
    def route(self) -> str:
        domains = [step.domain for step in self.steps if isinstance(step, Stage)]
        whole = domains.count(Extent.ELEMENT)
        smaller = f", and {len(domains) - whole} on smaller values" * (whole < len(domains))
        return f"{whole} stage{'s' * (whole != 1)}{smaller}"

    @functools.cached_property
    def runs(self) -> tuple[Run | Between | Total, ...]:
        return self._runs(False)

    @functools.cached_property
    def sharded_runs(self) -> tuple[Run | Between | Total, ...]:
        """`runs` for sharded tensors.

        A stage over elements runs alone, since a collective has to follow it.
        """
        return self._runs(True)

    def _runs(self, is_sharded: bool) -> tuple[Run | Between | Total, ...]:
        def can_join(index: int) -> int:
            step = self.steps[index]
            is_alone = not isinstance(step, Stage) or (is_sharded and step.domain is Extent.ELEMENT)
            return index if is_alone else -1

        groups = [list(group) for _, group in itertools.groupby(range(len(self.steps)), can_join)]
        return tuple(
            [
                self._run(group) if isinstance(step := self.steps[group[0]], Stage) else step
                for group in groups
            ]
        )

    def _run(self, indices: list[int]) -> Run:
        outside, stages = {*range(len(self.key.dtypes)), *self.torch_inputs.values()}, []
        for index, step in enumerate(self.steps):
            if isinstance(step, Stage) and index in indices:
                stages.append(step)
            elif isinstance(step, Stage):
                outside.update(step.reads, step.writes)
            else:
                outside.update(step if isinstance(step, Total) else step.gives.values())
        used = {value for stage in stages for value in (*stage.reads, *stage.writes)}
        operands = sorted(used & outside)
        new = {value: index for index, value in enumerate([*operands, *sorted(used - outside)])}
        values = tuple([self.values[value] for value in new])
        written = {value for stage in stages for value in stage.writes}
        key = KernelKey(
            Stages(tuple([stage.renumbered(new) for stage in stages]), values, len(operands)),
            self.key.scalar_count + len(self.sizes),
            tuple([value.dtype for value in values[: len(operands)]]),
            tuple([new[value] for value in operands if value in written]),
            examples=stages[0].key.examples,
            blocked=tuple([new[value] for value in self.key.blocked if value in new]),
        )
        return Run(_interned(key), tuple(operands))


@dataclass(frozen=True)
class InBatches:
    """The formula of a key whose rows have one shape, for a target that puts torch's ops into its graph."""

    update: StagedUpdate
    shape: Shape
    # How many rows those ops may take at a time.
    most: int

    def __call__(self, *inputs: Tensor) -> None:
        raise TypeError("Batches run only on a target that joins graphs")

    def __str__(self) -> str:
        return str(self.update.key)


def aligned(stack: Tensor, rank: int) -> Tensor:
    """Give a stack's entries `rank` dimensions, by adding leading ones as broadcasting does."""
    return stack.reshape(len(stack), *[*[1] * rank, *stack.shape[1:]][stack.dim() - 1 :])


@functools.cache
def _interned(key: KernelKey) -> KernelKey:
    """The first key equal to this one. Each step looks keys up, which is faster if they are identical."""
    return key


def over_rows(
    work: Between, inputs: Sequence[Tensor], count: int, device: torch.device, dtype: torch.dtype
) -> Sequence[Tensor]:
    """torch's ops on stacks of `count` entries. Their scalars are of `dtype`."""
    if not count:
        return [inputs[0].new_empty(0, *value_of(node).shape) for node in work.outputs]
    module = on_device(work, device, dtype)
    if not inputs:
        return [value.expand(count, *value.shape) for value in module()]
    return torch.vmap(module)(*inputs)


@functools.cache
def on_device(work: Between, device: torch.device, dtype: torch.dtype) -> GraphModule:
    """The module for `vmap`, with its new tensors made on `device`."""
    graph = copy.deepcopy(work.module.graph)
    for node in list(graph.nodes):
        if node.target is torch.ops.aten.copy.default:  # `vmap` has no rule for it.
            node.target = _converted_like
        if node.target is SUM and device.type == "cpu" and node.kwargs.get("dtype") is None:
            node.target, node.kwargs = ordered_sum, {}
        if node.kwargs.get("dtype") == torch.float64:
            node.update_kwarg("dtype", dtype)
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
    return GraphModule(work.module, graph).to(device)


def _converted_like(old: Tensor, new: Tensor) -> Tensor:
    return new.to(old.dtype).expand(old.shape)
