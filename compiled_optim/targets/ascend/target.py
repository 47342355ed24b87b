"""The `ascend` target: one static GE graph for a whole step, or CANN's eager op where that moves less.

A bucket whose tensors change from step to step runs in graphs over one tensor, or over `SLOTS` tensors of
one shape. A shape needs at most those two, whichever gradients are missing.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim.ir.cann_ops import COPY_AFTER
from compiled_optim.ir.kernel import Kernel, KernelKey, Row, positions_if
from compiled_optim.ir.stages import Shape
from compiled_optim.passes.analysis.nodes import value_of
from compiled_optim.passes.kernel.stage_formula import stages_of
from compiled_optim.passes.kernel.staged_update import InBatches, Run
from compiled_optim.targets.ascend import bridge, fused_op
from compiled_optim.targets.ascend.device import on_graph_device
from compiled_optim.targets.ascend.graph_passes import torchair_backend
from compiled_optim.targets.ascend.kernel import ascend_kernel
from compiled_optim.targets.ascend.products import WithProducts, WrongProducts, with_products
from compiled_optim.targets.ascend.steady_calls import SteadyCalls, launch_of, outline_of
from compiled_optim.targets.base import Bucket, Launch, Target, TargetError, flat, warn_of_failed_check
from compiled_optim.targets.coefficients import coefficient_table, table_width
from compiled_optim.targets.reductions import Chained, bodies_of, chained, on_grid, update_of

SLOTS = 8
# A kernel's first set of tensors gets a whole graph at once, and another after this many recent steps.
STEADY_STEPS = 3
MOST_WHOLE_GRAPHS = 4
# torchair's and CANN's compile times grow with a graph, so a bucket is cut at about this many nodes.
_MOST_NODES = 10_000

Formats = tuple[int | None, ...]
_AnyKernel = Kernel | Chained | WithProducts
# What a graph for all of a bucket depends on: its shapes, its sets of scalars and the stream.
_Pattern = tuple[tuple[Shape, ...], tuple[int, ...], int]


class _Signature(NamedTuple):
    kernel: _AnyKernel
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
    # Where the rows are in their bucket, if they are steady and go in as they are, without a view.
    source: tuple[Bucket, range] | None


# The config is kept beside its graphs so that its id is not reused.
_graphs: dict[tuple[_Signature, ...], tuple[Callable[..., Any], Any]] = {}


class _Patterns:
    """Decides which of a kernel's sets of tensors are steady enough to get a whole graph."""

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
        # By `outline_of` their buckets. With each comes what tells its `_Patterns` of another such step.
        self._steady: dict[Any, tuple[SteadyCalls, Callable[[], bool]]] = {}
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
        if not _gain_by_joining(buckets):
            return {}
        fit = [b for b in buckets if not (_lacks_fp8(b) or self._by_private_formats(b) or fused_op.suits(b))]
        if not _gain_by_joining(fit):
            return {}
        if launches := self._repeat(fit):
            return dict(zip(fit, launches, strict=True))
        patterns = {bucket: _pattern(bucket, ()) for bucket in fit}
        pattern = tuple([(bucket.key, *part) for bucket, part in patterns.items()])
        is_steady = functools.partial(self._patterns[()].is_steady, pattern)
        if pattern in self._unjoinable or not is_steady():
            return {}
        try:
            bridge.load_torchair()
            kernels = {bucket: self._kernel(bucket, ()) for bucket in fit}
            pieces = [
                piece for b in fit for piece in self._pieces(b, kernels[b], (), patterns[b], is_steady=True)
            ]
            launch = self._launch(graphs := _packed(pieces), fit[0].device)
        except (Warning, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Each bucket is then prepared alone, which names the one at fault.
            self._unjoinable.add(pattern)
            if isinstance(error, WrongProducts):
                warn_of_failed_check(error, "torch's ops run between two graphs")
            return {}
        self._remember(kernels, graphs, is_steady)
        launches = _one_for_each(launch, [bodies_of(kernel)[-1] for kernel in kernels.values()])
        return dict(zip(fit, launches, strict=True))

    def _in_graphs(self, bucket: Bucket, private: dict[Formats, Any]) -> Launch:
        if not private and (launches := self._repeat([bucket])):
            return launches[0]
        stages, graphs = stages_of(bucket.key), list[list[_Piece]]()
        if private and (bucket.key.blocked or (stages and not stages.is_flat)):
            raise TargetError("a tensor in a private format cannot be viewed as rows or blocks")
        for formats, rows in (private or {(): range(len(bucket.sizes))}).items():
            kernel, part = self._kernel(bucket, formats), bucket.only(rows) if private else bucket
            patterns = self._patterns[bucket.key, bucket.device, bucket.copied, formats, bucket.grids[:1]]
            is_steady = functools.partial(patterns.is_steady, pattern := _pattern(part, formats))
            graphs += [[piece] for piece in self._pieces(part, kernel, formats, pattern, is_steady())]
        launch = self._launch(graphs, bucket.device)
        if not private:
            self._remember({bucket: kernel}, graphs, is_steady)
        return replace(launch, kernel=bodies_of(kernel)[-1])

    def _remember(
        self, kernels: dict[Bucket, Any], graphs: list[list[_Piece]], is_steady: Callable[[], bool]
    ) -> None:
        """Keep the calls for `_repeat`, if the scan made the buckets and no tensor needs a view."""
        buckets, calls = list(kernels), []
        if (outline := outline_of(buckets)) is None:
            return
        for pieces in graphs:
            if len(sources := [piece.source for piece in pieces if piece.source]) < len(pieces):
                return
            graph = _graphs[tuple([piece.signature for piece in pieces])][0]
            calls.append((graph, [(buckets.index(bucket), rows) for bucket, rows in sources]))
        self._steady[outline] = SteadyCalls(list(kernels.values()), calls), is_steady

    def _repeat(self, buckets: list[Bucket]) -> list[Launch]:
        """A launch for each bucket, or none unless an earlier steady step had the same outline."""
        if (known := self._steady.get(outline_of(buckets))) is None:
            return []
        calls, count_as_recent = known
        count_as_recent()
        return _one_for_each(calls.launch(buckets), calls.kernels)

    def _launch(self, graphs: list[list[_Piece]], device: torch.device) -> Launch:
        known, config, calls = len(_graphs), self.compiler_config, []
        for pieces in graphs:
            signatures = tuple([piece.signature for piece in pieces])
            if (found := _graphs.get(signatures)) is None:
                found = _graphs[signatures] = _compile(pieces, device, config), config
            calls.append(
                (found[0], list(chain.from_iterable(chain([piece.table], *piece.rows) for piece in pieces)))
            )
        return replace(launch_of(calls, device), compilations=len(_graphs) - known)

    def _kernel(self, bucket: Bucket, formats: Formats) -> _AnyKernel:
        formula, device, config = bucket.key.formula, bucket.device, self.compiler_config

        def chain_of(stages: Any) -> Chained:
            keys = map(stages.broadcasting_key, stages.stages)
            return chained(stages, tuple([ascend_kernel(key, device, config, False) for key in keys]))

        if isinstance(formula, InBatches):
            chains = [chain_of(run.key.formula) for run in formula.update.runs if isinstance(run, Run)]
            return with_products(formula, tuple(chains), device, config)
        return (
            chain_of(formula)
            if stages_of(bucket.key)
            else ascend_kernel(bucket.key, device, config, not formats)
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
        self, bucket: Bucket, kernel: Any, formats: Formats, pattern: _Pattern, is_steady: bool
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
            most = min(most, kernel.formula.most) if isinstance(kernel, WithProducts) else most
            chunks += [rows[start : start + most] for start in range(0, len(rows), most)]
            tables = [coefficient_table(kernel, bucket.scalar_sets, device, avoids_fp64=True)] * len(chunks)
        else:
            chunks += _by_shape(shapes)
            scalars = [bucket.scalar_sets[sets[index]] for index in chain(*chunks)]
            table = coefficient_table(kernel, scalars, device, avoids_fp64=True)
            tables = list(table.split(list(map(len, chunks))))
        for chunk, table in zip(chunks, tables, strict=True):
            chunk_sets = tuple(_picked(sets, chunk) if is_steady else range(len(chunk)))
            chunk_shapes = tuple(_picked(shapes, chunk))
            signature = _Signature(
                kernel, device, chunk_shapes, (*chunk_sets, len(table)), id(config), formats, stream
            )
            source = (bucket, chunk) if isinstance(chunk, range) and columns is bucket.columns else None
            yield _Piece(signature, table.view(-1), list(_picked(operands, chunk)), source)


def _one_for_each(launch: Launch, kernels: list[Kernel]) -> list[Launch]:
    """The first bucket's launch does the work of all."""
    launch.kernel = kernels[0]
    return [launch, *[Launch(list, kernel, route=launch.route) for kernel in kernels[1:]]]


def _gain_by_joining(buckets: list[Bucket]) -> bool:
    return len(buckets) > 1 or any(isinstance(bucket.key.formula, InBatches) for bucket in buckets)


def _picked(values: Sequence[Any], rows: Sequence[int]) -> Sequence[Any]:
    return values[rows.start : rows.stop] if isinstance(rows, range) else [values[row] for row in rows]


def _lacks_fp8(bucket: Bucket) -> bool:
    return torch.float8_e4m3fn in bucket.key.dtypes and not bridge.has_fp8(bucket.device)


def _pattern(bucket: Bucket, formats: Formats) -> _Pattern:
    shapes: Any = bucket.grids if bucket.grids and not formats else [t.shape for t in bucket.columns[0]]
    return tuple(shapes), tuple(bucket.set_of_row), bridge.current_stream(bucket.device)


@functools.cache
def _nodes_per_row(kernel: _AnyKernel) -> int:
    return sum(len(body.body.graph.nodes) for body in bodies_of(kernel))


def _packed(pieces: list[_Piece]) -> list[list[_Piece]]:
    graphs, room = list[list[_Piece]](), 0
    for piece in pieces:
        nodes = len(piece.rows) * _nodes_per_row(kernel := piece.signature.kernel)
        if (nodes := nodes + (kernel.nodes_per_batch if isinstance(kernel, WithProducts) else 0)) > room:
            graphs, room = [*graphs, []], _MOST_NODES
        graphs[-1].append(piece)
        room -= nodes
    return graphs


def _with_equal_ranks(columns: list[list[Tensor]]) -> list[list[Tensor]]:
    """View each row's scalars at its tensors' rank.

    Tensors in a private format cannot be viewed themselves.
    """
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
        tensors, products = iter(inputs), list[Tensor]()
        for signature in signatures:
            products = _emit(signature, tensors, products)

    # Batches of one update share their stand-ins, whatever their shapes.
    kinds = [(signature.formats, *(t.dtype for t in rows[0])) for signature, _, rows, _ in pieces]
    alike: dict[Any, list[Row]] = defaultdict(list)
    for kind, piece in zip(kinds, pieces, strict=True):
        alike[kind] += piece.rows
    stand_ins = {kind: iter(_scratch(rows, kind[0])) for kind, rows in alike.items()}
    for kind, (_, table, rows, _) in zip(kinds, pieces, strict=True):
        scratch += chain([torch.zeros_like(table)], *islice(stand_ins[kind], len(rows)))
    has_stages = not all(isinstance(signature.kernel, Kernel) for signature in signatures)
    with on_graph_device(device):
        graph = bridge.lower(step, scratch, config, orders_writes=has_stages)
        # CANN compiles on the first call. If that fails, it must be before any weight has been written.
        graph(*scratch)
    return graph


def _emit(signature: _Signature, tensors: Iterator[Tensor], products: list[Tensor]) -> list[Tensor]:
    """Update a piece's rows with torch ops. Its table and then its rows are the next of `tensors`.

    Takes and returns the latest batch's products. The next waits for them, so GE can reuse their memory.
    """
    kernel: Any = signature.kernel
    width, sets = table_width(kernel), signature.sets[:-1]
    dtypes, table = [value_of(n).dtype for n in kernel.coefficient_nodes], next(tensors)
    if isinstance(kernel, WithProducts) and products and dtypes:
        table = COPY_AFTER(table, products)
    values = table.unbind() if dtypes else ()
    coefficients = {
        chosen: [values[chosen * width + index].to(dtype) for index, dtype in enumerate(dtypes)]
        for chosen in dict.fromkeys(sets)
    }
    rows = [tuple(islice(tensors, len(kernel.operands))) for _ in sets]
    if isinstance(kernel, WithProducts):
        return kernel.update([coefficients[chosen] for chosen in sets], rows)
    for chosen, row in zip(sets, rows, strict=True):
        update_of(kernel)(*coefficients[chosen], *row, *positions_if(kernel.positioned, row))
    return products


def _scratch(rows: list[Row], formats: Formats) -> list[Row]:
    """Stand-ins that share memory: the largest row's, or with private formats one row's for each shape."""
    if formats:
        examples = {row[0].shape: row for row in rows}
        by_shape = {shape: tuple(map(torch.zeros_like, row)) for shape, row in examples.items()}
        return [by_shape[row[0].shape] for row in rows]
    buffers = [column[0].new_zeros(max(map(Tensor.numel, column))) for column in zip(*rows, strict=True)]
    return [tuple(b[: t.numel()].view(t.shape) for b, t in zip(buffers, row, strict=True)) for row in rows]
