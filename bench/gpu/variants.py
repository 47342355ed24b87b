"""Our steps in other formats and with reductions: the whole time of each, and the device's part."""

from dataclasses import dataclass
from typing import Any

import torch

import compiled_optim as co
from bench.gpu.events import DeviceTimer
from bench.shared.case import Case
from bench.shared.tensors import as_parameters, random_gradients, random_weights
from compiled_optim.measure.timing import Timing, seconds_taken

_BF16, _FP32 = torch.bfloat16, torch.float32
# The class, the weights' dtype, and the keywords.
VARIANTS: dict[str, tuple[Any, torch.dtype, dict[str, Any]]] = {
    "adamw": (co.AdamW, _FP32, {}),
    "bf16": (co.AdamW, _BF16, {}),
    "remainder": (co.AdamW, _BF16, {"master_weights": "remainder"}),
    "stochastic-int8": (co.AdamW, _BF16, {"stochastic_rounding": True, "state_dtype": torch.int8}),
    "lamb": (co.Lamb, _FP32, {}),
    "adafactor": (co.Adafactor, _FP32, {}),
}
_WARM_UP = 3


@dataclass(frozen=True)
class StepTimes:
    whole: Timing
    on_device: Timing


def time_variant(name: str, case: Case, rounds: int, timer: DeviceTimer) -> StepTimes:
    cls, dtype, options = VARIANTS[name]
    weights, gradients = ([t.to(dtype) for t in make(case)] for make in (random_weights, random_gradients))
    optimizer = cls(as_parameters(weights, gradients), fused=True, **options)
    step = co.compile_step(optimizer, case.target, strict=True).step
    for _ in range(_WARM_UP):
        step()
    whole = Timing.of([seconds_taken(step, case.device) for _ in range(rounds)])
    return StepTimes(whole, Timing.of([timer.seconds(step) for _ in range(rounds)]))
