"""Split an update that is not element-wise into kernels, with the work on smaller values between them.

    u = f(p, g); p -= u * (norm(p) / norm(u))
        kernel 0:  sum(p * p), sum(u * u)     between:  r = sqrt(.) / sqrt(.)     kernel 1:  p -= f(p, g) * r

Only the last kernel writes, so each works out again what it needs. An op that is neither element-wise nor a
sum or a maximum, such as a matrix product, gets its operand whole and also runs between kernels.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from compiled_optim._torch.tracing import FakeTensorMode, isolated
from compiled_optim.ir.kernel import KernelKey
from compiled_optim.ir.stages import REDUCED, Extent, Grid, Reduction
from compiled_optim.ir.whole_ops import block_count, block_max, kept_whole, spread_blocks
from compiled_optim.passes.analysis.nodes import is_pointwise, is_scalar, value_of
from compiled_optim.passes.build import build_scalar_graph
from compiled_optim.passes.kernel.plain_reductions import MAX, SUM, plain_reductions
from compiled_optim.passes.pipeline import run_passes
from compiled_optim.passes.splice import ancestors, extract, trace

aten = torch.ops.aten
_RUN = 128


class Between(NamedTuple):
    """Work on the small values of one tensor. It is run on a whole bucket's at once, under `vmap`."""

    function: GraphModule
    inputs: list[Node]
    outputs: list[Node]


class Stage(NamedTuple):
    """Its kernel's operands are the update's own, then `given`, `kept` and `broadcast`."""

    key: KernelKey
    # Whole tensors that it reads from the work before it, and that it writes for the work after it.
    given: list[Node]
    kept: list[Node]
    broadcast: list[Node]
    reduced: list[Node]
    after: Between


@dataclass(frozen=True, eq=False)
class StagedKernel:
    # From the update's scalars to `coefficients`.
    prologue: GraphModule
    coefficients: list[Node]
    # By their index: the update's operands that kernels take, and the nodes of the others.
    operands: list[int]
    small: dict[int, Node]
    before: Between
    stages: list[Stage]
    # The new values of small operands, by index, and what the update returns.
    writes: dict[int, Node]
    results: list[Node]
    # The tensor's dimensions that make up each dimension of its grid.
    dims: tuple[range, ...]
    # Of all small values.
    dtype: torch.dtype

    def grid(self, shape: Sequence[int]) -> Grid:
        return Grid(*[math.prod([shape[dim] for dim in own]) for own in self.dims])

    def shape_of(self, extent: Extent, shape: Sequence[int]) -> tuple[int, ...]:
        return _shape_of(extent, shape, self.dims)

    @functools.cached_property
    def takes_whole_tensors(self) -> bool:
        return any(stage.given or stage.kept for stage in self.stages)

    @functools.cached_property
    def needs_row_major(self) -> bool:
        extents = {e for s in self.stages for e in (*s.key.broadcast, *(r.extent for r in s.key.reductions))}
        return self.takes_whole_tensors or not extents <= {Extent.TENSOR}


@dataclass(frozen=True)
class _StageFormula:
    """Stages of different shapes share a kernel if they print alike."""

    code: str
    module: GraphModule = field(compare=False)
    # The dtype that each input is given back, if it is not passed in its own.
    casts: tuple[torch.dtype | None, ...]
    kept: int
    broadcast: int
    positioned: bool
    dtype: torch.dtype

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...] | None:
        end = len(inputs) - self.positioned - self.broadcast
        targets, given = inputs[end - self.kept : end], (*inputs[: end - self.kept], *inputs[end:])
        values = self.module(
            *(x if to is None else x.to(to) for x, to in zip(given, self.casts, strict=True))
        )
        for target, value in zip(targets, values, strict=False):
            target.copy_(value)
        return tuple([value.to(self.dtype) for value in values[self.kept :]]) or None

    def __str__(self) -> str:
        return f"stage of {len(self.module.graph.nodes)} nodes"


def trace_update(key: KernelKey) -> GraphModule:
    """The whole update of one tensor of `key.shape`. Call it `isolated`."""
    assert key.shape is not None
    shapes = {**dict(key.small), **dict.fromkeys(key.blocked, (block_count(math.prod(key.shape)),))}

    def update(*inputs: Tensor) -> list[Tensor]:
        results = key.formula(*inputs)
        return [magnitudes.max() for magnitudes in results] if key.amax else []

    with FakeTensorMode():
        inputs = [torch.empty((), dtype=torch.float64) for _ in range(key.scalar_count)]
        dtypes = enumerate((*key.dtypes, *[torch.int32] * key.positioned))
        inputs += [torch.empty(shapes.get(index, key.shape), dtype=dtype) for index, dtype in dtypes]
        return trace(update, inputs)


@functools.cache
def split_stages(key: KernelKey, device: torch.device) -> StagedKernel:
    with isolated(), kept_whole():
        gm = trace_update(key)
        run_passes(gm, (plain_reductions,))
        gm.graph.eliminate_dead_code()
        return _Splitter(key, gm, device).split()


class _Splitter:
    """Each node is `scalar` (from the update's scalars alone), `full` (in a kernel), or else small."""

    def __init__(self, key: KernelKey, gm: GraphModule, device: torch.device) -> None:
        self.key, self.gm, self.device, self.shape = key, gm, device, tuple(key.shape or ())
        self.dtype = torch.float64 if torch.float64 in key.dtypes else torch.float32
        inputs = gm.graph.find_nodes(op="placeholder")
        self.scalar_inputs, self.tensors = inputs[: key.scalar_count], inputs[key.scalar_count :]
        self.small_inputs = {index: self.tensors[index] for index, _ in key.small}
        self.scalar, self.full = set(self.scalar_inputs), set(self.tensors) - set(self.small_inputs.values())
        self.calls: list[Any] = [node for node in gm.graph.nodes if node.op in ("call_function", "get_attr")]
        # How many kernels must have run before a node can.
        self.level = dict.fromkeys(inputs, 0)
        for node in self.calls:
            self._classify(node)
        writes = gm.graph.find_nodes(op="call_function", target=aten.copy_.default)
        self.full_writes = [node for node in writes if node in self.full]
        self.small_writes: list[Any] = [node for node in writes if node not in self.full]
        self.work = [n for n in self.calls if n not in self.full and n not in self.scalar and n not in writes]

    def _classify(self, node: Any) -> None:
        inputs, shape = node.all_input_nodes, getattr(value_of(node), "shape", None)
        if node.target in (aten.copy_.default, aten.copy.default):
            is_full = node.args[0] in self.full
        elif node.target in (block_max.op, spread_blocks.op):
            is_full = True
        elif any(argument in self.full for argument in inputs):
            is_full = is_pointwise(node.target) and (shape == self.shape or bool(self.key.blocked))
        else:  # An outer product.
            grows = all(getattr(value_of(argument), "shape", None) != shape for argument in inputs)
            is_full = is_pointwise(node.target) and shape == self.shape and grows
        if is_full:
            self.full.add(node)
        elif self.scalar.issuperset(inputs) and is_scalar(node) and node.target is not aten.copy_.default:
            self.scalar.add(node)
        self.level[node] = max((self.level[a] + (a in self.full and not is_full) for a in inputs), default=0)

    def _is_reduction(self, node: Any) -> bool:
        return node.target in (SUM, MAX) and node.args[0] in self.full

    def _is_small(self, node: Node) -> bool:
        return node not in self.full and node not in self.scalar

    def split(self) -> StagedKernel:
        reductions = list(filter(self._is_reduction, self.work))
        others = [node for node in (*self.work, *self.small_writes) if node not in reductions]
        kept = _inputs_of(others, self.full.__contains__)
        read = _inputs_of([node for node in self.calls if node in self.full], self._is_small)
        self.dims, self.extent = self._choose_grid(reductions, read, bool(kept))
        last = max(self.level[n] for n in (*self.full_writes, *kept, *(own.args[0] for own in reductions)))
        results: Any = self.gm.graph.output_node().args[0]
        writes = {self.tensors.index(node.args[0]): node.args[1] for node in self.small_writes}
        self.needed = {*read, *writes.values(), *results}
        coefficients = _inputs_of([*self.work, *self.small_writes], self.scalar.__contains__)
        stages = [
            self._stage(
                [node for node in kept if self.level[node] == level],
                [node for node in reductions if self.level[node] == level + 1],
                self.full_writes if level == last else [],
                self._between(level + 1),
            )
            for level in range(last + 1)
        ]
        operands = [index for index in range(len(self.key.dtypes)) if index not in self.small_inputs]
        parts = (
            self._prologue(coefficients),
            coefficients,
            operands,
            self.small_inputs,
            self._between(0),
            stages,
        )
        return StagedKernel(*parts, writes, list(results), self.dims, self.dtype)

    def _choose_grid(
        self, reductions: list[Any], read: list[Node], has_whole: bool
    ) -> tuple[Any, dict[Node, Extent]]:
        """The grid on which the values that enter and leave kernels are smallest, and their extents."""
        shape, rank = self.shape, len(self.shape)
        varies = {}
        for node in reductions:
            dims = {dim % rank for dim in (node.args[1] if len(node.args) > 1 else ()) or range(rank)}
            varies[node] = {dim for dim in range(rank) if dim not in dims and shape[dim] > 1}
        wanted = [*varies.values()]
        for node in read:
            own = value_of(node).shape
            wanted.append({rank - len(own) + dim for dim, size in enumerate(own) if size > 1})

        def extents_on(dims: tuple[range, ...]) -> list[Extent]:
            def size(extent: Extent) -> tuple[int, bool]:
                return math.prod(_shape_of(extent, shape, dims)), (extent is Extent.ELEMENT) != has_whole

            constant = {e: {dim for own in REDUCED[e] for dim in dims[own]} for e in Extent}
            fitting = [[e for e in Extent if constant[e].isdisjoint(own)] for own in wanted]
            # Each is the smallest that fits. A reduction cannot have `ELEMENT`, which comes last.
            return [
                own[0]
                if own[0] is Extent.TENSOR
                else min(own[: -1 if i < len(varies) else None] or own, key=size)
                for i, own in enumerate(fitting)
            ]

        def cost(dims: tuple[range, ...]) -> tuple[bool, int]:
            extents = extents_on(dims)
            total = sum(math.prod(_shape_of(extent, shape, dims)) for extent in extents)
            return Extent.ELEMENT in extents[: len(varies)], total

        cuts = itertools.combinations_with_replacement(range(rank + 1), 2)
        best = min(((range(i), range(i, j), range(j, rank)) for i, j in cuts), key=cost)
        extents = extents_on(best)
        self.reduced_to = dict(zip(reductions, extents, strict=False))
        return best, dict(zip(read, extents[len(varies) :], strict=True))

    def _stage(self, kept: list[Node], reduced: list[Any], writes: list[Node], after: Between) -> Stage:
        key, outputs = self.key, [*kept, *(node.args[0] for node in reduced)]
        found = ancestors([*outputs, *writes], stop=filter(self._is_small, self.gm.graph.nodes))
        calls = [node for node in self.calls if node in found]
        read = _inputs_of(calls, self._is_small)
        given = [node for node in read if self.extent[node] is Extent.ELEMENT]
        broadcast = [node for node in read if node not in given]
        operands = [node for node in self.tensors[: len(key.dtypes)] if node in self.full]
        position = [node for node in self.tensors[len(key.dtypes) :] if node in found]
        inputs = [*self.scalar_inputs, *operands, *given, *broadcast, *position]
        module = extract(inputs, calls, tuple(outputs), root=self.gm)
        casts = tuple([self._own_dtype(node) if node in read else None for node in inputs])
        formula = _StageFormula(
            module.code, module, casts, len(kept), len(broadcast), bool(position), self.dtype
        )
        first_kept = len(operands) + len(given)
        stage_key = KernelKey(
            formula,
            key.scalar_count,
            (*(value_of(node).dtype for node in operands), *[self.dtype] * (len(read) + len(kept))),
            (*(operands.index(node.args[0]) for node in writes), *range(first_kept, first_kept + len(kept))),
            bool(position),
            examples=key.examples,
            blocked=tuple([operands.index(self.tensors[index]) for index in key.blocked]),
            broadcast=tuple(map(self.extent.__getitem__, broadcast)),
            reductions=tuple(
                [Reduction("sum" if n.target is SUM else "max", self.reduced_to[n]) for n in reduced]
            ),
        )
        return Stage(stage_key, given, kept, broadcast, reduced, after)

    def _own_dtype(self, node: Node) -> torch.dtype | None:
        """A 0-d float does not promote a tensor, so as a tensor itself it must not be wider."""
        value = value_of(node)
        is_count = value.dtype == torch.int64  # Kernels lack that type.
        return None if is_count or (is_scalar(node) and value.is_floating_point()) else value.dtype

    def _between(self, level: int) -> Between:
        """A reduction takes its kernel's partial result, under its own node, and finishes it."""
        own = [node for node in self.work if self.level[node] == level]
        partial = list(filter(self._is_reduction, own))
        outside = _inputs_of([node for node in own if node not in partial], lambda node: node not in own)
        outputs = [
            n for n in own if n in self.needed or any(self.level.get(u, level) > level for u in n.users)
        ]
        graph = torch.fx.Graph()
        new = {node: graph.placeholder(node.name) for node in (*partial, *outside)}
        for node in own:
            finishes = node in partial
            copy = graph.node_copy(node, lambda a, node=node, finishes=finishes: new[node if finishes else a])  # type: ignore[misc]
            new[node] = copy
            if copy.target is aten.copy.default:  # `vmap` has no rule for it.
                copy.target = _converted_like
            if copy.target is SUM and self.device.type == "cpu":
                copy.target, copy.kwargs = ordered_sum, {}
            if copy.kwargs.get("dtype") == torch.float64:
                copy.update_kwarg("dtype", self.dtype)
            if "device" in copy.kwargs:
                copy.update_kwarg("device", self.device)
        graph.output(tuple(map(new.__getitem__, outputs)))
        return Between(GraphModule(self.gm, graph), [*partial, *outside], outputs)

    def _prologue(self, coefficients: list[Node]) -> GraphModule:
        found = ancestors(coefficients)
        module = extract(
            self.scalar_inputs, [n for n in self.calls if n in found], coefficients, root=self.gm
        )
        return build_scalar_graph(
            lambda *scalars: tuple([value.to(self.dtype) for value in module(*scalars)]),
            (torch.float64,) * self.key.scalar_count,
        )


def _converted_like(old: Tensor, new: Tensor) -> Tensor:
    return new.to(old.dtype).expand(old.shape)


def ordered_sum(values: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    """A sum on the CPU that does not depend on the number of threads, as `Tensor.sum` does."""
    total, dims = values, list(dims or range(values.dim()))
    if values.dim() and values.dim() - 1 in dims and values.shape[-1] >= 2 * _RUN:
        # torch gives each of several sums to one thread, and is faster than `cumsum`.
        whole = values.shape[-1] // _RUN * _RUN
        total = torch.cat([values[..., :whole].unflatten(-1, (-1, _RUN)).sum(-1), values[..., whole:]], -1)
    for dim in (dim for dim in dims if values.shape[dim] > 1):
        total = total.double().cumsum(dim).narrow(dim, -1, 1)
    return (total if keepdim else total.squeeze(dims)).to(
        values.dtype if values.is_floating_point() else torch.long
    )


def _shape_of(extent: Extent, shape: Sequence[int], dims: tuple[range, ...]) -> tuple[int, ...]:
    constant = {dim for own in REDUCED[extent] for dim in dims[own]}
    return tuple([1 if dim in constant else size for dim, size in enumerate(shape)])


def _inputs_of(nodes: Iterable[Node], is_wanted: Any) -> list[Node]:
    return list(dict.fromkeys(a for node in nodes for a in node.all_input_nodes if is_wanted(a)))
