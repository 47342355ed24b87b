"""The `ascend` target: one static GE graph for a whole step, or CANN's eager op where that moves less.

A bucket whose tensors change from step to step runs in graphs over one tensor, or over `SLOTS` tensors of
one shape. A shape needs at most those two, whichever gradients are missing.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim.ir.kernel import Kernel, KernelKey, Row, positions_if
from compiled_optim.ir.stages import Shape
from compiled_optim.passes.analysis.nodes import value_of
from compiled_optim.passes.kernel.stage_formula import stages_of
from compiled_optim.targets.ascend import bridge, fused_op
from compiled_optim.targets.ascend.device import on_graph_device
from compiled_optim.targets.ascend.graph_passes import torchair_backend
from compiled_optim.targets.ascend.kernel import ascend_kernel
from compiled_optim.targets.base import Bucket, Launch, Target, TargetError, flat
from compiled_optim.targets.coefficients import coefficient_table, table_width
from compiled_optim.targets.reductions import Chained, bodies_of, chained, on_grid, update_of

SLOTS = 8
# A kernel's first set of tensors gets a whole graph at once, and another after this many recent steps.
STEADY_STEPS = 3
MOST_WHOLE_GRAPHS = 4
# torchair's and CANN's compile times grow with a graph, so a bucket is cut at about this many nodes.
_MOST_NODES = 10_000

Formats = tuple[int | None, ...]
# What a graph for all of a bucket depends on: its shapes, its sets of scalars and the stream.
_Pattern = tuple[tuple[Shape, ...], tuple[int, ...], int]


class _Signature(NamedTuple):
    kernel: Kernel | Chained
    device: torch.device
    shapes: tuple[Shape, ...]
    # For each tensor, its row of the table of coefficients. Last, the number of rows.
    sets: tuple[int, ...]
    config_id: int
    # A graph keeps the formats of its first call without checking them, and refuses any other stream.
    formats: Formats
    stream: int


class _Piece(NamedTuple):
    """Rows that one kernel updates in one graph, with their table of coefficients."""

    signature: _Signature
    table: Tensor
    rows: list[Row]


# The config is kept beside its graphs so that its id is not reused.
_graphs: dict[tuple[_Signature, ...], tuple[Callable[..., Any], Any]] = {}


class _Patterns:
    """Decides which of one kernel's sets of tensors get a graph of their own."""

    def __init__(self) -> None:
        self._whole: list[Any] = []
        # Several batches of one stage take turns within a step.
        self._recent: deque[Any] = deque(maxlen=8)

    def is_steady(self, pattern: Any) -> bool:
        self._recent.append(pattern)
        if pattern in self._whole:
            return True
        if not self._whole or (
            self._recent.count(pattern) >= STEADY_STEPS and len(self._whole) < MOST_WHOLE_GRAPHS
        ):
            self._whole.append(pattern)
            return True
        return False


class AscendTarget(Target):
    name = "ascend"
    joins_graphs = True
    is_scanned = True
    # A GE graph is not known to run inside a capture, and the eager op would have its lr frozen there.
    can_be_recorded = False

    def __init__(self, compiler_config: Any = None) -> None:
        super().__init__(compiler_config)
        self._patterns: dict[tuple[Any, ...], _Patterns] = defaultdict(_Patterns)
        self._unjoinable: set[tuple[Any, ...]] = set()
        self._plain: dict[KernelKey, list[int]] = {}

    def graph_backend(self) -> Any:
        return torchair_backend(self.compiler_config)

    def prepare(self, bucket: Bucket) -> Launch:
        bridge.load_torchair()
        if _lacks_fp8(bucket):
            raise TargetError("fp8 state needs an Ascend 950, since no other chip has fp8 casts")
        private = self._by_private_formats(bucket)
        if private or not fused_op.suits(bucket):
            return self._in_graphs(bucket, private)
        update = fused_op.prepare(bucket)
        if (masters := fused_op.reconciling(bucket)) is None:
            return Launch(update, route="ApplyAdamWV2")
        reconcile = self._in_graphs(masters, {})

        def run() -> None:
            reconcile.run()
            update()

        return Launch(run, None, reconcile.compilations, f"ApplyAdamWV2 after {reconcile.route}")

    def prepare_together(self, buckets: list[Bucket]) -> dict[Bucket, Launch]:
        """A steady set of tensors takes one graph, however many kernels it needs."""
        fit = [b for b in buckets if not (_lacks_fp8(b) or self._by_private_formats(b) or fused_op.suits(b))]
        patterns = {bucket: _pattern(bucket, ()) for bucket in fit}
        pattern = tuple([(bucket.key, *own) for bucket, own in patterns.items()])
        if len(fit) < 2 or pattern in self._unjoinable or not self._patterns[()].is_steady(pattern):
            return {}
        try:
            bridge.load_torchair()
            kernels = {bucket: self._kernel(bucket, ()) for bucket in fit}
            pieces = [
                piece for b in fit for piece in self._pieces(b, kernels[b], (), patterns[b], is_steady=True)
            ]
            launch = self._launch(_packed(pieces), fit[0].device)
        except (Warning, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:  # Each bucket is then prepared alone, which names the one at fault.
            self._unjoinable.add(pattern)
            return {}
        launches = [launch, *[Launch(list, route=launch.route)] * (len(fit) - 1)]
        return {
            b: replace(own, kernel=bodies_of(kernels[b])[-1]) for b, own in zip(fit, launches, strict=True)
        }

    def _in_graphs(self, bucket: Bucket, private: dict[Formats, Any]) -> Launch:
        stages, pieces = stages_of(bucket.key), list[_Piece]()
        if private and (bucket.key.blocked or (stages and not stages.is_flat)):
            raise TargetError("a tensor in a private format cannot be viewed as rows or blocks")
        for formats, rows in (private or {(): range(len(bucket.sizes))}).items():
            kernel, part = self._kernel(bucket, formats), bucket.only(rows) if private else bucket
            patterns = self._patterns[bucket.key, bucket.device, bucket.staged, formats, bucket.grids[:1]]
            pattern = _pattern(part, formats)
            pieces += self._pieces(part, kernel, formats, pattern, patterns.is_steady(pattern))
        launch = self._launch([[piece] for piece in pieces], bucket.device)
        return replace(launch, kernel=bodies_of(kernel)[-1])

    def _launch(self, graphs: list[list[_Piece]], device: torch.device) -> Launch:
        known, config, calls = len(_graphs), self.compiler_config, []
        for pieces in graphs:
            signatures = tuple([piece.signature for piece in pieces])
            if (found := _graphs.get(signatures)) is None:
                found = _graphs[signatures] = _compile(pieces, device, config), config
            calls.append((found[0], [t for piece in pieces for t in chain([piece.table], *piece.rows)]))

        def run() -> None:
            with on_graph_device(device):
                for graph, inputs in calls:
                    graph(*inputs)

        return Launch(run, None, len(_graphs) - known, f"{len(calls)} GE graph call{'s' * (len(calls) > 1)}")

    def _kernel(self, bucket: Bucket, formats: Formats) -> Kernel | Chained:
        if (stages := stages_of(bucket.key)) is None:
            return ascend_kernel(bucket.key, bucket.device, self.compiler_config, not formats)
        keys = map(stages.broadcasting_key, stages.stages)
        return chained(
            stages, tuple([ascend_kernel(k, bucket.device, self.compiler_config, False) for k in keys])
        )

    def _by_private_formats(self, bucket: Bucket) -> dict[Formats, Any]:
        """The rows by their tensors' formats, with () for all plain. Empty if no row has a private one."""
        # Asking takes a call per tensor, and no such tensor is made while torch_npu does not allow it.
        sizes = list(bucket.sizes)
        if self._plain.get(bucket.key) == sizes and not bridge.allows_private_formats(bucket.device):
            return {}
        rows: dict[Formats, list[int]] = defaultdict(list)
        for index, row in enumerate(bucket.rows):
            formats = tuple(map(bridge.private_format, row))
            rows[() if set(formats) == {None} else formats].append(index)
        is_plain = rows.keys() == {()}
        self._plain[bucket.key] = sizes if is_plain else []
        return {} if is_plain else rows

    def _pieces(
        self, bucket: Bucket, kernel: Kernel | Chained, formats: Formats, pattern: _Pattern, is_steady: bool
    ) -> Iterator[_Piece]:
        config, device, rows = self.compiler_config, bucket.device, range(len(bucket.sizes))
        columns = _with_equal_ranks(bucket.columns) if formats else on_grid(bucket)
        shapes, sets, stream = pattern
        # A private format is tied to its shape, so such a tensor cannot be viewed as flat.
        if not (formats or bucket.grids) and not (
            is_steady and () not in shapes and all(map(Tensor.is_contiguous, columns[0]))
        ):
            columns = [list(map(flat, column)) for column in columns]
            shapes = tuple([tensor.shape for tensor in columns[0]])
        taken = [columns[index] for index in kernel.operands if index < len(columns)]
        operands, chunks = list(zip(*taken, strict=True)) or [()] * len(rows), list[Sequence[int]]()
        if is_steady:
            most = max(1, _MOST_NODES // _nodes_per_row(kernel))
            chunks += [rows[start : start + most] for start in range(0, len(rows), most)]
            tables = [coefficient_table(kernel, bucket.scalar_sets, device, avoids_fp64=True)] * len(chunks)
        else:
            chunks += _by_shape(shapes)
            scalars = [bucket.scalar_sets[sets[index]] for index in chain(*chunks)]
            table = coefficient_table(kernel, scalars, device, avoids_fp64=True)
            tables = list(table.split(list(map(len, chunks))))
        for chunk, table in zip(chunks, tables, strict=True):
            own_sets = tuple(map(sets.__getitem__, chunk) if is_steady else range(len(chunk)))
            own_shapes = tuple(map(shapes.__getitem__, chunk))
            signature = _Signature(
                kernel, device, own_shapes, (*own_sets, len(table)), id(config), formats, stream
            )
            yield _Piece(signature, table.view(-1), [operands[index] for index in chunk])


def _lacks_fp8(bucket: Bucket) -> bool:
    return torch.float8_e4m3fn in bucket.key.dtypes and not bridge.has_fp8(bucket.device)


def _pattern(bucket: Bucket, formats: Formats) -> _Pattern:
    shapes: Any = bucket.grids if bucket.grids and not formats else [t.shape for t in bucket.columns[0]]
    return tuple(shapes), tuple(bucket.set_of_row), bridge.current_stream(bucket.device)


@functools.cache
def _nodes_per_row(kernel: Kernel | Chained) -> int:
    return sum(len(body.body.graph.nodes) for body in bodies_of(kernel))


def _packed(pieces: list[_Piece]) -> list[list[_Piece]]:
    graphs, room = list[list[_Piece]](), 0
    for piece in pieces:
        if (nodes := len(piece.rows) * _nodes_per_row(piece.signature.kernel)) > room:
            graphs, room = [*graphs, []], _MOST_NODES
        graphs[-1].append(piece)
        room -= nodes
    return graphs


def _with_equal_ranks(columns: list[list[Tensor]]) -> list[list[Tensor]]:
    """A private format allows no view, so a tensor's numbers are viewed to broadcast with it as it is."""
    ranks = [max(map(Tensor.dim, row)) for row in zip(*columns, strict=True)]
    return [[t if t.dim() == n else t.view([1] * n) for t, n in zip(c, ranks, strict=True)] for c in columns]


def _by_shape(shapes: Sequence[Shape]) -> Iterator[list[int]]:
    by_shape = defaultdict(list)
    for index, shape in enumerate(shapes):
        by_shape[shape].append(index)
    for indices in by_shape.values():
        full = len(indices) - len(indices) % SLOTS
        yield from (indices[start : start + SLOTS] for start in range(0, full, SLOTS))
        yield from ([index] for index in indices[full:])


def _compile(pieces: list[_Piece], device: torch.device, config: Any) -> Callable[..., Any]:
    signatures, scratch = [piece.signature for piece in pieces], list[Tensor]()

    def step(*inputs: Tensor) -> None:
        tensors = iter(inputs)
        for signature in signatures:
            _emit(signature, tensors)

    for signature, table, rows in pieces:
        scratch += chain([torch.zeros_like(table)], *_scratch(rows, signature.formats))
    has_stages = any(isinstance(signature.kernel, Chained) for signature in signatures)
    with on_graph_device(device):
        graph = bridge.lower(step, scratch, config, orders_writes=has_stages)
        # CANN compiles on the first call. If that fails, it must be before any weight has been written.
        graph(*scratch)
    return graph


def _emit(signature: _Signature, tensors: Iterator[Tensor]) -> None:
    """Update a piece's rows with torch ops. Its table and then its rows are the next of `tensors`."""
    kernel, width, sets = signature.kernel, table_width(signature.kernel), signature.sets[:-1]
    dtypes, body, table = (
        [value_of(n).dtype for n in kernel.coefficient_nodes],
        update_of(kernel),
        next(tensors),
    )
    values = table.unbind() if dtypes else ()
    coefficients = {
        own: [values[own * width + index].to(dtype) for index, dtype in enumerate(dtypes)]
        for own in dict.fromkeys(sets)
    }
    for own in sets:
        row = [next(tensors) for _ in kernel.operands]
        body(*coefficients[own], *row, *positions_if(kernel.positioned, row))


def _scratch(rows: list[Row], formats: Formats) -> list[Row]:
    """Stand-ins that share memory: the largest row's, or with private formats one row's for each shape."""
    if formats:
        examples = {row[0].shape: row for row in rows}
        by_shape = {shape: tuple(map(torch.zeros_like, row)) for shape, row in examples.items()}
        return [by_shape[row[0].shape] for row in rows]
    buffers = [own[0].new_zeros(max(map(Tensor.numel, own))) for own in zip(*rows, strict=True)]
    return [tuple(b[: t.numel()].view(t.shape) for b, t in zip(buffers, row, strict=True)) for row in rows]
