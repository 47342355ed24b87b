"""Interleaved timing, so that a machine's drift falls on every row alike."""

import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from typing_extensions import Self

from bench.shared.devices import seconds_taken

MIN_ROUNDS = 7
MAX_ROUNDS = 1000
SECONDS_PER_CASE = 12.0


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


def time_interleaved(
    steps: dict[str, Callable[[], object]],
    device: str,
    before_round: Callable[[], object],
    rounds: int | None = None,
) -> dict[str, Timing]:
    """One step of every row per round, in rotating order. Without `rounds`, quick steps get more of them.

    As in training, other work runs between two steps of a row, so its state is not kept hot in cache.
    """
    samples: dict[str, list[float]] = {name: [] for name in steps}
    order = deque(steps)
    deadline = time.perf_counter() + SECONDS_PER_CASE
    for finished in range(rounds or MAX_ROUNDS):
        if rounds is None and finished >= MIN_ROUNDS and time.perf_counter() > deadline:
            break
        before_round()
        for name in order:
            samples[name].append(seconds_taken(steps[name], device))
        order.rotate(-1)
    return {name: Timing.of(seconds) for name, seconds in samples.items()}
