"""Two ways to do one job on the host, checked against each other and then timed in turns."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import compiled_optim as co
from bench.shared.agreement import update_error
from bench.shared.errors import BenchError, Disagreement
from compiled_optim.measure.timing import Timing, time_interleaved

MAX_NORM = 1.0
# Adam's update shows the gradients' factor only if they are about as small as eps.
ADAMW: dict[str, Any] = {"lr": 1e-2, "weight_decay": 0.1, "eps": 1e-4}
CHECKED_STEPS = 2


@dataclass
class Side:
    step: Callable[[], object]
    weights: Callable[[], Iterable[Tensor]]
    # Ours, which must have run compiled.
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)
    # Makes the gradients, if the step uses them up.
    backward: Callable[[], object] = lambda: None
    # For each step, the time that it spent on what a device would do.
    device_seconds: list[float] = field(default_factory=list)
    remark: Callable[[], str] = str
    # Lets go of memory that the collector cannot free.
    close: Callable[[], object] = lambda: None


@dataclass(frozen=True)
class Result:
    ours: Timing
    theirs: Timing
    relative_error: float
    remark: str

    @property
    def speed(self) -> float:
        return self.theirs.median_s / self.ours.median_s


def compare(ours: Side, theirs: Side, start: list[Tensor], bound: float, rounds: int) -> Result:
    """`bound` is on the distance between the two sides' weights, relative to the update from `start`."""
    sides = {"ours": ours, "theirs": theirs}
    for side in [ours, theirs] * CHECKED_STEPS:
        side.backward()
        side.step()
    errors = [update_error(*row) for row in zip(ours.weights(), theirs.weights(), start, strict=True)]
    if not all(error <= bound for error in errors):
        raise Disagreement(f"our update is {max(errors):.2g} from theirs, above the bound of {bound:.2g}")
    for optimizer in (*ours.optimizers, *theirs.optimizers):
        if fallbacks := co.explain(optimizer).fallbacks:
            raise BenchError(f"our step fell back: {fallbacks[0]}")

    steps = {name: side.step for name, side in sides.items()}
    whole = time_interleaved(steps, "cpu", lambda: (ours.backward(), theirs.backward()), rounds)
    on_host = {name: _less(whole[name], side.device_seconds[-rounds:]) for name, side in sides.items()}
    remark = " against ".join(filter(None, [ours.remark(), theirs.remark()]))
    return Result(on_host["ours"], on_host["theirs"], max(errors), remark)


def _less(timing: Timing, seconds: list[float]) -> Timing:
    if not seconds:
        return timing
    return Timing.of([whole - part for whole, part in zip(timing.samples_s, seconds, strict=True)])
