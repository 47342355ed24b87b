"""The `eager` target: the formula as torch ops, with no compiler.

Each op has a fixed cost and makes a pass over memory, so small tensors are joined and large ones cut.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from compiled_optim.ir.kernel import KernelKey, Row, positions_if
from compiled_optim.ir.stages import Extent
from compiled_optim.ir.whole_ops import BLOCK
from compiled_optim.passes.kernel.stage_formula import Stages, ordered_sum, stages_of
from compiled_optim.targets.base import Bucket, Launch, Target, flat, is_disabled
from compiled_optim.targets.in_place import InPlace, rewrite
from compiled_optim.targets.reductions import on_grid

# In elements. On a CPU each thread's temporaries should stay in cache; elsewhere only their memory matters.
_THREAD_PIECE = 1 << 17
_MOST_THREADS = 16
_DEVICE_PIECE = 1 << 24
# For a sum, which must not depend on the number of threads.
_SUMMED_PIECE = 1 << 18
# Fewer elements than this would not repay the tracing.
_WORTH_REWRITING = 1 << 19


def prepare(bucket: Bucket) -> Launch:
    key, on_cpu = bucket.key, bucket.device.type == "cpu"
    piece = _THREAD_PIECE * min(torch.get_num_threads(), _MOST_THREADS) if on_cpu else _DEVICE_PIECE
    large = on_cpu and not key.blocked and sum(bucket.sizes) >= _WORTH_REWRITING
    rewrites = (
        large and type(bucket.columns[0][0]) in (torch.Tensor, torch.nn.Parameter) and not is_disabled()
    )
    if stages := stages_of(key):
        # A stage can be rewritten in place only if it returns nothing and broadcasts nothing.
        is_plain = [
            not (s.results or stages.walks_rows(s) or s.domain is Extent.TENSOR) for s in stages.stages
        ]
        updates = [
            _Update(s.key, piece, rewrites and plain)
            for s, plain in zip(stages.stages, is_plain, strict=True)
        ]
        return Launch(lambda: _run_stages(bucket, stages, updates))
    update = _Update(key, piece, rewrites)

    def run() -> None:
        for scalars, rows in bucket.by_scalars():
            _run_rows(key, update.given(scalars), rows, piece, update.buffers[: len(key.dtypes)])

    return Launch(run)


class _Update:
    """A formula that runs on pieces of tensors. With `rewrites`, it works in place where it can."""

    def __init__(self, key: KernelKey, piece: int, rewrites: bool) -> None:
        self.key, self.piece, self._rewritten = key, piece, _rewritten(key) if rewrites else None
        self.buffers = _allocate([*key.dtypes, *self._rewritten.scratch], piece) if self._rewritten else ()

    def given(self, scalars: Sequence[torch.Tensor], **options: Any) -> Callable[..., Any]:
        """Bind the scalars, and return a function of a piece's tensors.

        `options` go to the original formula.
        """
        if self._rewritten is None:
            return functools.partial(self.key.formula, *scalars, **options)
        body, coefficients = self._rewritten.body, self._rewritten.prologue(*scalars)
        scratch = self.buffers[len(self.key.dtypes) :]

        def update(*tensors: torch.Tensor) -> None:
            size = tensors[0].numel()
            body(*(scratch if size == self.piece else [t[:size] for t in scratch]), *coefficients, *tensors)

        return update


class EagerTarget(Target):
    name = "eager"
    prepare = staticmethod(prepare)


def _run_stages(bucket: Bucket, stages: Stages, updates: list[_Update]) -> None:
    scalars = {index: bucket.scalar_tensors(index) for index in set(bucket.set_of_row)}
    shared: dict[int, dict[int, torch.Tensor]] = {index: {} for index in scalars}
    columns = on_grid(bucket)
    if stages.is_joined:
        columns = [[torch.cat(columns[0], 2)], *(column[:1] for column in columns[1:])]
    for index, *row in zip(bucket.set_of_row, *columns, strict=False):
        call = functools.partial(_run_stage, stages, updates, scalars[index], shared[index])
        stages.run(row, call, is_ordered=row[0].is_cpu)


def _run_stage(
    stages: Stages, updates: list[_Update], scalars: Any, shared: Any, index: int, tensors: list[Any]
) -> Any:
    """Run one stage and return its results. For a tensor that it splits, those are reduced per piece."""
    stage = stages.stages[index]
    key, operands, ops = stage.key, tensors[: len(stage.operands)], [op for op, _ in stage.results]
    numbers = [number.reshape(()) for number in tensors[len(operands) :]]
    update, largest = (
        updates[index].given([*scalars, *numbers], shared=shared),
        max(operands, key=torch.numel),
    )
    piece = _SUMMED_PIECE if "sum" in ops and largest.is_cpu else updates[index].piece
    if (
        stages.walks_rows(stage)
        or "store" in ops
        or (largest.numel() <= piece and not updates[index].buffers)
    ):
        return update(*operands, *positions_if(key.positioned, operands))
    parts, add = [], ordered_sum if largest.is_cpu else torch.sum
    for number, cut in enumerate(_cuts(key, tuple(operands), piece)):
        found = zip(ops, update(*cut, *positions_if(key.positioned, cut, number * piece)) or (), strict=True)
        parts.append([add(terms) if op == "sum" else terms.max() for op, terms in found])
    return [torch.stack(column).view(1, 1, -1) for column in zip(*parts, strict=True)]


@functools.cache
def _rewritten(key: KernelKey) -> InPlace | None:
    """The formula in place, or None if it cannot be traced. The original gives the same result."""
    with contextlib.suppress(RuntimeError):
        return rewrite(key)
    return None


def _allocate(dtypes: list[torch.dtype], size: int) -> Row:
    """A scratch tensor for each dtype, in one block.

    Separate ones would fault their pages in on each step.
    """
    lengths = [size * dtype.itemsize for dtype in dtypes]
    parts = torch.empty(sum(lengths), dtype=torch.uint8, device="cpu").split(lengths)
    return tuple(part.view(dtype) for part, dtype in zip(parts, dtypes, strict=True))


def _run_rows(key: KernelKey, update: Callable[..., None], rows: list[Row], piece: int, buffers: Row) -> None:
    # Rows that differ only in their first dimension can be joined without a flat view of each tensor.
    alike: dict[Any, list[tuple[Row, int]]] = {}
    largest = 0 if key.positioned or key.blocked else piece // 4
    for row in rows:
        if (size := (first := row[0]).numel()) > largest:
            for index, cut in enumerate(_cuts(key, row, piece)):
                update(*cut, *positions_if(key.positioned, cut, index * piece))
        else:
            rest = tuple(first.shape)[1:] if first.ndim and first.is_contiguous() else None
            alike.setdefault(rest, []).append((row, size))
    small, rests, waiting = list[Row](), set[Any](), 0
    for rest, entries in alike.items():
        for row, size in entries:
            if waiting + size > piece:
                _run_joined(key, update, small, rests, waiting, buffers)
                small, rests, waiting = [], set(), 0
            small.append(row)
            rests.add(rest)
            waiting += size
    if small:
        _run_joined(key, update, small, rests, waiting, buffers)


def _cuts(key: KernelKey, row: Row, piece: int) -> Iterator[Row]:
    pieces = (
        flat(tensor).split(piece // BLOCK if i in key.blocked else piece) for i, tensor in enumerate(row)
    )
    return zip(*pieces, strict=True)


def _run_joined(
    key: KernelKey, update: Callable[..., None], rows: list[Row], rests: set[Any], size: int, buffers: Row
) -> None:
    """Concatenate small rows, update them at once, and copy the results back.

    `rests` has their shapes after the first dimension, with None for a row that needs a flat view.
    """
    if len(rows) == 1:
        return update(*map(flat, rows[0]))
    columns, rest = list(zip(*rows, strict=True)), next(iter(rests))
    if len(rests) > 1 or rest is None:
        columns, rest = [tuple(map(flat, column)) for column in columns], ()
    outs: Any = [buffer[:size].view(-1, *rest) for buffer in buffers] or [None] * len(columns)
    joined = [torch.cat(column, out=out) for column, out in zip(columns, outs, strict=True)]
    update(*([tensor.view(-1) for tensor in joined] if rest else joined))
    lengths = [tensor.shape[0] for tensor in columns[0]]
    for index in key.writes:
        torch._foreach_copy_(columns[index], joined[index].split_with_sizes(lengths))
