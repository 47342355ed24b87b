"""The `eager` target: the formula itself, with no tracing and no compiler.

Each op has a fixed cost and allocates its result, so small tensors are joined and large ones cut.
"""

import torch

from compiled_optim.kernel.update import Row, Update
from compiled_optim.targets.target import Bucket, Launch, flat

# In elements. On a CPU the temporaries should stay in cache; elsewhere only their memory matters.
_CPU_PIECE = 1 << 18
_DEVICE_PIECE = 1 << 24


def prepare(bucket: Bucket) -> Launch:
    piece = _CPU_PIECE if bucket.device.type == "cpu" else _DEVICE_PIECE

    def run() -> None:
        for scalars, rows in bucket.by_scalars():
            small: list[Row] = []
            waiting = 0
            for row in rows:
                views, size = tuple(map(flat, row)), row[0].numel()
                if size > piece // 4:
                    for cut in zip(*(view.split(piece) for view in views), strict=True):
                        bucket.update.formula(*scalars, *cut)
                    continue
                if waiting + size > piece:
                    _run_joined(bucket.update, scalars, small)
                    small, waiting = [], 0
                small.append(views)
                waiting += size
            if small:
                _run_joined(bucket.update, scalars, small)

    return Launch(run)


def _run_joined(update: Update, scalars: list[torch.Tensor], rows: list[Row]) -> None:
    columns = list(zip(*rows, strict=True))
    joined = [torch.cat(column) for column in columns]
    update.formula(*scalars, *joined)
    sizes = [tensor.numel() for tensor in columns[0]]
    for index in update.writes:
        torch._foreach_copy_(columns[index], joined[index].split_with_sizes(sizes))
