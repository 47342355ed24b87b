"""The `eager` target: the formula itself, with no tracing and no compiler.

Each op has a fixed cost and allocates its result, so small tensors are joined and large ones cut.
"""

from collections.abc import Iterator

import torch

from compiled_optim.ir.kernel import KernelKey, Row, positions
from compiled_optim.targets.base import Bucket, Launch, flat

# In elements. On a CPU the temporaries should stay in cache; elsewhere only their memory matters.
_CPU_PIECE = 1 << 18
_DEVICE_PIECE = 1 << 24


def prepare(bucket: Bucket) -> Launch:
    piece = _CPU_PIECE if bucket.device.type == "cpu" else _DEVICE_PIECE
    update = bucket.key

    def measure() -> torch.Tensor:
        amax = []
        for index, row in zip(bucket.set_of_row, bucket.rows, strict=True):
            scalars = bucket.scalar_tensors(index)
            found = [
                torch.stack([m.max() for m in update.formula(*scalars, *cut)]) for cut in _cuts(row, piece)
            ]
            amax.append(torch.stack(found).amax(0))
        return torch.stack(amax)

    def run() -> None:
        for scalars, rows in bucket.by_scalars():
            small: list[Row] = []
            waiting = 0
            for row in rows:
                size = row[0].numel()
                if size > piece // 4 or update.positioned:
                    for index, cut in enumerate(_cuts(row, piece)):
                        where = [positions(cut[0], index * piece)] if update.positioned else []
                        update.formula(*scalars, *cut, *where)
                    continue
                if waiting + size > piece:
                    _run_joined(update, scalars, small)
                    small, waiting = [], 0
                small.append(tuple(map(flat, row)))
                waiting += size
            if small:
                _run_joined(update, scalars, small)

    return Launch(measure if update.amax else run)


def _cuts(row: Row, piece: int) -> Iterator[Row]:
    return zip(*(flat(tensor).split(piece) for tensor in row), strict=True)


def _run_joined(update: KernelKey, scalars: list[torch.Tensor], rows: list[Row]) -> None:
    columns = list(zip(*rows, strict=True))
    joined = [torch.cat(column) for column in columns]
    update.formula(*scalars, *joined)
    sizes = [tensor.numel() for tensor in columns[0]]
    for index in update.writes:
        torch._foreach_copy_(columns[index], joined[index].split_with_sizes(sizes))
