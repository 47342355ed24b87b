"""The `eager` target: the formula itself, with no tracing and no compiler."""

from compiled_optim.targets.target import Bucket, Launch, flat, scalar_tensor

# The formula allocates a temporary per op. On a CPU, pieces of this size keep them in cache.
_CPU_PIECE = 1 << 17


def prepare(bucket: Bucket) -> Launch:
    def run() -> None:
        previous, scalars = None, []
        for row, values, size in zip(bucket.rows, bucket.scalars, bucket.sizes, strict=True):
            if values is not previous:
                previous, scalars = values, [scalar_tensor(value) for value in values]
            if bucket.device.type == "cpu" and size > _CPU_PIECE:
                for piece in zip(*(flat(tensor, size).split(_CPU_PIECE) for tensor in row), strict=True):
                    bucket.update.formula(*scalars, *piece)
            else:
                # A 0-d operand would be promoted to the scalars' fp64.
                bucket.update.formula(*scalars, *(row if row[0].dim() else (flat(t, 1) for t in row)))

    return Launch(run)
