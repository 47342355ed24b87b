"""The memory bandwidth that streaming code reaches on this machine."""

import torch

from compiled_optim.measure.timing import seconds_taken

BUFFER_BYTES = 512 * 2**20
REPEATS = 5


def measure_bandwidth(device: str) -> float:
    """Bytes read plus bytes written per second, at best, by in-place ops over buffers far above cache size.

    In place like an optimizer: a separate output would add page faults and reads for ownership.
    """
    updated, addend = (torch.ones(BUFFER_BYTES // 4, dtype=torch.float32, device=device) for _ in range(2))
    passes_and_ops = [(2, lambda: updated.neg_()), (3, lambda: updated.add_(addend))]
    return max(
        passes * BUFFER_BYTES / seconds_taken(op, device)
        for _ in range(REPEATS)
        for passes, op in passes_and_ops
    )
