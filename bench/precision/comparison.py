"""Checks each low-precision row against fp32 AdamW, then times and weighs them all."""

from dataclasses import dataclass

import torch
from tqdm import tqdm

from bench.precision.rows import PRECISION_ROWS
from bench.shared.agreement import MASTER, Reference, checked_gradients, update_error
from bench.shared.case import DTYPES, Case
from bench.shared.errors import Disagreement
from bench.shared.footprint import Footprint
from bench.shared.optimizers import OPTIMIZERS
from bench.shared.progress import stage
from bench.shared.rows import Stepper
from bench.shared.tensors import as_parameters, flip, random_weights
from compiled_optim.measure import memory
from compiled_optim.measure.timing import Timing, time_interleaved

# Per parameter: the first weights, the gradients of each checked step, fp32 AdamW's result, and temporaries.
CHECK_BYTES = 24


@dataclass(frozen=True)
class PrecisionResult:
    label: str
    relative_error: float
    timing: Timing
    footprint: Footprint
    must_move_bytes: int
    moved_bytes: int | None
    step_peak_bytes: int | None


@dataclass(frozen=True)
class CheckedRow:
    parameters: list[torch.Tensor]
    stepper: Stepper
    relative_error: float


class SanityCheck:
    """fp32 AdamW runs once, and only its weights are kept, to leave the memory to the rows."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.initial = random_weights(case)
        self.steps = [list(gradients) for gradients in checked_gradients(case)]
        reference = Reference(case, self.initial, frozenset((MASTER, *OPTIMIZERS[case.optimizer].state_keys)))
        for gradients in self.steps:
            reference.step(gradients)
        self.expected = reference.weights

    def run(self, name: str, gradients: list[torch.Tensor]) -> CheckedRow:
        row = PRECISION_ROWS[name]
        parameters = as_parameters([weight.to(DTYPES[row.dtype]) for weight in self.initial], gradients)
        stepper = row.build(self.case, parameters)
        for fresh in self.steps:
            torch._foreach_copy_(gradients, fresh)
            stepper.step()
        errors = list(map(update_error, parameters, self.expected, self.initial))
        for index, error in enumerate(errors):
            if not error <= row.bound:
                raise Disagreement(
                    f"row {name!r} disagrees with fp32 AdamW after {len(self.steps)} steps: the update of "
                    f"tensor {index} has relative error {error:.2g}, above the bound of {row.bound:.2g}. "
                    "Leave it out with --rows to time the others."
                )
        return CheckedRow(parameters, stepper, max(errors))


def compare(case: Case, rows: list[str], rounds: int | None, progress: tqdm) -> dict[str, PrecisionResult]:
    gradients = {
        dtype: [torch.empty(shape, dtype=DTYPES[dtype], device=case.device) for shape in case.shapes]
        for dtype in {PRECISION_ROWS[name].dtype for name in rows}
    }
    check, checked = SanityCheck(case), {}
    # The peers compile once per shape, and there may be more shapes than Dynamo allows by default.
    with torch._dynamo.config.patch(recompile_limit=256):
        for name in rows:
            with stage(progress, f"compiling and checking {name}"):
                checked[name] = check.run(name, gradients[PRECISION_ROWS[name].dtype])
        del check

        steps = {name: row.stepper.step for name, row in checked.items()}
        shared = [gradient for own in gradients.values() for gradient in own]
        with stage(progress, "timing"), torch.compiler.set_stance("fail_on_recompile"):
            timings = time_interleaved(steps, case.device, lambda: flip(shared), rounds)
            return {name: _weigh(name, checked[name], timings[name], case.device) for name in rows}


def _weigh(name: str, checked: CheckedRow, timing: Timing, device: str) -> PrecisionResult:
    row, stepper = PRECISION_ROWS[name], checked.stepper
    footprint = Footprint.of(checked.parameters, stepper.optimizer)
    return PrecisionResult(
        label=row.label,
        relative_error=checked.relative_error,
        timing=timing,
        footprint=footprint,
        must_move_bytes=footprint.one_pass - (footprint.weights if row.whole_master else 0),
        moved_bytes=row.traffic(footprint, stepper.optimizer) if row.traffic else None,
        step_peak_bytes=memory.peak_extra_bytes(stepper.step, device) if memory.can_measure(device) else None,
    )
