"""What can only be measured with a row alone in its process: its first call and its memory."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch

from bench.shared.case import Case
from bench.shared.devices import open_device
from bench.shared.fresh_process import run_in_fresh_process
from bench.shared.rows import ROWS
from bench.shared.tensors import as_parameters, random_gradients, random_weights
from compiled_optim.measure import memory
from compiled_optim.measure.timing import seconds_taken


@dataclass(frozen=True)
class ColdStart:
    # Building the optimizer, compiling, allocating state and stepping once.
    first_call_s: float
    # The most that a later step takes on top of what is held between steps. None where it cannot be read.
    step_peak_bytes: int | None
    # Held between steps beyond weights, gradients and state. On CPU that includes a compiler's own objects.
    retained_bytes: int | None
    # The part of the first call spent in `zeros_like`. The cost of fresh pages varies widely.
    allocation_s: float


def measure_cold_start(case: Case, row: str, caches: str | None = None) -> ColdStart:
    return run_in_fresh_process(partial(_measure, case, row), caches)


def _measure(case: Case, row: str) -> ColdStart:
    open_device(case.device)
    parameters = as_parameters(random_weights(case), list(random_gradients(case)))
    with_memory = memory.can_measure(case.device)
    without_optimizer = memory.bytes_in_use(case.device) if with_memory else 0

    torch.get_device_module(case.device).synchronize()
    with _timing_allocations(row in ("fused", "compiled")) as allocations:
        start = time.perf_counter()
        stepper = ROWS[row].build(case, parameters)
        first_call_s = time.perf_counter() - start + seconds_taken(stepper.step, case.device)
    if not with_memory:
        return ColdStart(first_call_s, None, None, sum(allocations))

    # The second step may still compile, since it is the first that finds state.
    stepper.step()
    state_bytes = case.resident_bytes - 2 * case.weight_bytes
    retained = max(0, memory.bytes_in_use(case.device) - without_optimizer - state_bytes)
    return ColdStart(
        first_call_s, memory.peak_extra_bytes(stepper.step, case.device), retained, sum(allocations)
    )


@contextlib.contextmanager
def _timing_allocations(wanted: bool) -> Iterator[list[float]]:
    seconds: list[float] = []
    zeros_like = torch.zeros_like

    def timed(*args: Any, **kwargs: Any) -> torch.Tensor:
        start = time.perf_counter()
        zeros = zeros_like(*args, **kwargs)
        seconds.append(time.perf_counter() - start)
        return zeros

    # Dynamo would trace the replacement, so the rows that use it are left alone.
    with mock.patch.object(torch, "zeros_like", timed) if wanted else contextlib.nullcontext():
        yield seconds
