"""The `eager` target: the formula as torch ops, with no compiler.

Each op has a fixed cost and makes a pass over memory, so small tensors are joined and large ones cut.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from compiled_optim.ir.kernel import KernelKey, Row, positions
from compiled_optim.ir.whole_ops import BLOCK
from compiled_optim.passes.kernel.stage_formula import stages_of
from compiled_optim.targets.base import Bucket, Launch, Target, flat, is_disabled
from compiled_optim.targets.in_place import InPlace, rewrite
from compiled_optim.targets.reductions import on_grid

# In elements. On a CPU each thread's temporaries should stay in cache; elsewhere only their memory matters.
_THREAD_PIECE = 1 << 17
_MOST_THREADS = 16
_DEVICE_PIECE = 1 << 24
# Fewer elements than this would not repay the tracing.
_WORTH_REWRITING = 1 << 19


def prepare(bucket: Bucket) -> Launch:
    if stages_of(bucket.key):
        return Launch(lambda: _run_stages(bucket))
    key, on_cpu = bucket.key, bucket.device.type == "cpu"
    piece = _THREAD_PIECE * min(torch.get_num_threads(), _MOST_THREADS) if on_cpu else _DEVICE_PIECE
    large = on_cpu and not (key.amax or key.blocked) and sum(bucket.sizes) >= _WORTH_REWRITING
    plain = large and type(bucket.columns[0][0]) in (torch.Tensor, torch.nn.Parameter)
    rewritten = _rewritten(key) if plain and not is_disabled() else None

    def measure() -> torch.Tensor:
        amax = []
        for index, row in zip(bucket.set_of_row, bucket.rows, strict=True):
            scalars = bucket.scalar_tensors(index)
            found = [
                torch.stack([m.max() for m in key.formula(*scalars, *cut)]) for cut in _cuts(key, row, piece)
            ]
            amax.append(torch.stack(found).amax(0))
        return torch.stack(amax)

    def run() -> None:
        buffers = _allocate([*key.dtypes, *rewritten.scratch], piece) if rewritten else ()
        joined, scratch = buffers[: len(key.dtypes)], buffers[len(key.dtypes) :]

        def update(scalars: Row, *tensors: torch.Tensor) -> None:
            size = tensors[0].numel()
            fitting = scratch if size == piece else [tensor[:size] for tensor in scratch]
            (rewritten.body if rewritten else key.formula)(*fitting, *scalars, *tensors)

        for scalars, rows in bucket.by_scalars():
            coefficients = rewritten.prologue(*scalars) if rewritten else tuple(scalars)
            _run_rows(key, functools.partial(update, coefficients), rows, piece, joined)

    return Launch(measure if key.amax else run)


class EagerTarget(Target):
    name = "eager"
    prepare = staticmethod(prepare)


def _run_stages(bucket: Bucket) -> None:
    scalars = {index: bucket.scalar_tensors(index) for index in set(bucket.set_of_row)}
    shared: dict[int, dict[int, torch.Tensor]] = {index: {} for index in scalars}
    for index, *row in zip(bucket.set_of_row, *on_grid(bucket), strict=True):
        bucket.key.formula(*scalars[index], *row, shared=shared[index])


@functools.cache
def _rewritten(key: KernelKey) -> InPlace | None:
    """None for a formula that cannot be traced. Run as written, it gives the same result."""
    with contextlib.suppress(RuntimeError):
        return rewrite(key)
    return None


def _allocate(dtypes: list[torch.dtype], size: int) -> Row:
    """As one block, which malloc keeps between steps. Separate ones would fault their pages in each time."""
    lengths = [size * dtype.itemsize for dtype in dtypes]
    parts = torch.empty(sum(lengths), dtype=torch.uint8, device="cpu").split(lengths)
    return tuple(part.view(dtype) for part, dtype in zip(parts, dtypes, strict=True))


def _run_rows(key: KernelKey, update: Callable[..., None], rows: list[Row], piece: int, buffers: Row) -> None:
    small: list[Row] = []
    waiting = 0
    for row in rows:
        size = row[0].numel()
        if size > piece // 4 or key.positioned or key.blocked:
            for index, cut in enumerate(_cuts(key, row, piece)):
                update(*cut, *([positions(cut[0], index * piece)] if key.positioned else []))
            continue
        if waiting + size > piece:
            _run_joined(key, update, small, buffers)
            small, waiting = [], 0
        small.append(tuple(map(flat, row)))
        waiting += size
    if small:
        _run_joined(key, update, small, buffers)


def _cuts(key: KernelKey, row: Row, piece: int) -> Iterator[Row]:
    pieces = (flat(own).split(piece // BLOCK if i in key.blocked else piece) for i, own in enumerate(row))
    return zip(*pieces, strict=True)


def _run_joined(key: KernelKey, update: Callable[..., None], rows: list[Row], buffers: Row) -> None:
    columns = list(zip(*rows, strict=True))
    sizes = [tensor.numel() for tensor in columns[0]]
    outs: Any = [buffer[: sum(sizes)] for buffer in buffers] or [None] * len(columns)
    joined = [torch.cat(column, out=out) for column, out in zip(columns, outs, strict=True)]
    update(*joined)
    for index in key.writes:
        torch._foreach_copy_(columns[index], joined[index].split_with_sizes(sizes))
