"""The memory bandwidth that streaming code reaches on this machine."""

from collections.abc import Callable

import torch
from torch import Tensor

import compiled_optim as co
from compiled_optim.measure.timing import seconds_taken

BUFFER_BYTES = 512 * 2**20
REPEATS = 8


class _Streaming(co.Rule):
    """Adam's traffic with next to no arithmetic."""

    state_keys = ("first", "second")
    counts_steps = False

    def update(self, param: Tensor, grad: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
        return param + grad, -first, -second


class _Streamer(co.RuleOptimizer):
    rule = _Streaming


def measure_bandwidth(device: str) -> float:
    """Bytes read plus bytes written per second, at best, by in-place passes over very large buffers.

    In place like an optimizer: a separate output would add page faults and reads for ownership. A core keeps
    more requests in flight with more streams, so one pass has as many as Adam.
    """
    updated, addend = (torch.ones(BUFFER_BYTES // 4, dtype=torch.float32, device=device) for _ in range(2))
    passes_and_ops: list[tuple[int, Callable[[], object]]] = [
        (2, updated.neg_),
        (3, lambda: updated.add_(addend)),
    ]
    if device == "cpu":
        updated.grad = addend
        passes_and_ops.append((7, _Streamer([updated], {}, fused=True).step))
    return max(
        passes * BUFFER_BYTES / seconds_taken(op, device)
        for _ in range(REPEATS)
        for passes, op in passes_and_ops
    )
