"""Interleaved timing, so that a machine's drift falls on every row alike."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch
from typing_extensions import Self

from compiled_optim.measure.ranks import ALONE, Ranks
from compiled_optim.step import native_scan

MIN_ROUNDS = 7
MAX_ROUNDS = 1000
SECONDS_PER_CASE = 5.0
# Rounds go on until every ratio is known this well, or for this long.
PRECISION = 0.05
MOST_SECONDS = 60.0


@dataclass(frozen=True)
class Timing:
    median_s: float
    lower_quartile_s: float
    upper_quartile_s: float
    min_s: float
    samples_s: list[float]

    @classmethod
    def of(cls, samples: list[float]) -> Self:
        lower, median, upper = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(median, lower, upper, min(samples), samples)


def seconds_taken(work: Callable[[], object], device: str) -> float:
    """Wall time from an idle device until it is idle again, so launches and kernels both count."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def time_interleaved(
    steps: dict[str, Callable[[], object]],
    device: str,
    before_round: Callable[[], object],
    rounds: int | None = None,
    share_tensors: bool = False,
    ranks: Ranks = ALONE,
) -> dict[str, Timing]:
    """One step of every row per round, in rotating order. Without `rounds`, until the ratios are known.

    As in training, other work runs between two steps of a row, so its state is not kept hot in cache.
    Rows that `share_tensors` would warm it for each other, so there `before_round` precedes every step.
    With `ranks`, each step starts on all of them at once, and takes as long as on the slowest.
    """
    native_scan.loading().result()  # Its build would take a core.
    samples: dict[str, list[float]] = {name: [] for name in steps}
    order = deque(steps)
    start = time.perf_counter()
    for finished in range(rounds or MAX_ROUNDS):
        (elapsed,) = ranks.max(time.perf_counter() - start)
        may_stop = rounds is None and finished >= MIN_ROUNDS and elapsed > SECONDS_PER_CASE
        if may_stop and (elapsed > MOST_SECONDS or uncertainty(list(samples.values())) <= PRECISION):
            break
        for name in order:
            if share_tensors or name == order[0]:
                before_round()
            ranks.wait()
            samples[name] += ranks.max(seconds_taken(steps[name], device))
        order.rotate(-1)
    return {name: Timing.of(seconds) for name, seconds in samples.items()}


def uncertainty(rows: list[list[float]]) -> float:
    """The widest relative half-width, among all pairs of rows, of a 95% interval for their median ratio."""
    widest = 0.0
    for index, row in enumerate(rows):
        for other in rows[:index]:
            ratios = sorted(
                seconds / other_seconds for seconds, other_seconds in zip(row, other, strict=True)
            )
            # The number of ratios below the true median is binomial.
            rank = max(int(len(ratios) / 2 - 0.98 * math.sqrt(len(ratios)) - 0.5), 0)
            widest = max(widest, (ratios[-1 - rank] - ratios[rank]) / 2 / statistics.median(ratios))
    return widest
