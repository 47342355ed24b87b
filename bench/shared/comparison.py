"""One case from start to finish: check the rows, time them, then measure each alone."""

import warnings
from dataclasses import dataclass

import torch
from tqdm import tqdm

import compiled_optim as co
from bench.shared.agreement import check_agreement
from bench.shared.case import Case
from bench.shared.cold_start import ColdStart, measure_cold_start
from bench.shared.preflight import require_memory
from bench.shared.progress import stage
from bench.shared.rows import ROWS, require_our_kernel
from bench.shared.tensors import as_parameters, flip, random_weights
from compiled_optim.measure.timing import Timing, time_interleaved


@dataclass(frozen=True)
class RowResult:
    row: str
    label: str
    relative_error: float
    timing: Timing
    speedup: float
    bytes_per_s: float
    cold_start: ColdStart | None
    step_peak_percent: float | None


@dataclass(frozen=True)
class Comparison:
    case: Case
    baseline: str
    moved_bytes: int
    resident_bytes: int
    explain: str | None
    rows: list[RowResult]


def stage_count(rows: list[str], cold_start: bool) -> int:
    """How far `compare` advances the progress bar."""
    return 2 + (len(rows) if cold_start else 0)


def check_fits(case: Case, rows: list[str]) -> None:
    needed = (len(rows) + 1) * (case.resident_bytes - case.weight_bytes) + 3 * case.weight_bytes
    require_memory(case, len(rows), needed)


def compare(case: Case, rows: list[str], rounds: int | None, cold_start: bool, progress: tqdm) -> Comparison:
    with warnings.catch_warnings():
        # The backend has no `strict`, and a fallback must not be timed as compiled.
        warnings.simplefilter("error", co.FallbackWarning)
        errors, timings, explain = _check_and_time(case, rows, rounds, progress)

    baseline = "fused" if "fused" in rows else rows[0]
    results = []
    for name in rows:
        cold = None
        if cold_start:
            with stage(progress, f"{case}: first call of {name}"):
                cold = measure_cold_start(case, name)
        peak = cold.step_peak_bytes if cold else None
        results.append(
            RowResult(
                row=name,
                label=ROWS[name].label,
                relative_error=errors[name],
                timing=timings[name],
                speedup=timings[baseline].median_s / timings[name].median_s,
                bytes_per_s=case.moved_bytes / timings[name].median_s,
                cold_start=cold,
                step_peak_percent=None if peak is None else 100 * peak / case.resident_bytes,
            )
        )
    return Comparison(case, baseline, case.moved_bytes, case.resident_bytes, explain, results)


def _check_and_time(
    case: Case, rows: list[str], rounds: int | None, progress: tqdm
) -> tuple[dict[str, float], dict[str, Timing], str | None]:
    # Earlier cases would count towards Dynamo's recompile limit, past which it runs eagerly.
    torch.compiler.reset()
    with stage(progress, f"{case}: checking results"):
        weights = random_weights(case)
        gradients = [torch.empty_like(weight) for weight in weights]
        steppers = {name: ROWS[name].build(case, as_parameters(weights, gradients)) for name in rows}
        errors = check_agreement(case, steppers, weights, gradients)
        for name in rows:
            if ROWS[name].must_reach_kernel:
                require_our_kernel(name, steppers[name].optimizer)

    steps = {name: stepper.step for name, stepper in steppers.items()}
    with stage(progress, f"{case}: timing"), torch.compiler.set_stance("fail_on_recompile"):
        timings = time_interleaved(steps, case.device, lambda: flip(gradients), rounds)
    explain = str(co.explain(steppers["compiled"].optimizer)) if "compiled" in steppers else None
    return errors, timings, explain
