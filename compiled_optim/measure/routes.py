"""`doctor --report`: each way that AdamW can run on this device, checked against eager and timed."""

import importlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from compiled_optim.frontends.compile_step import compile_step, explain
from compiled_optim.measure.table import format_ms
from compiled_optim.measure.timing import time_interleaved
from compiled_optim.optim.classes import AdamW
from compiled_optim.targets.base import FallbackWarning, is_mismatch, summary
from compiled_optim.targets.registry import AUTOMATIC

# Two of GPT-2's blocks.
SHAPES = [(2304, 768), (768, 768), (3072, 768), (768, 3072), (2304,), (3072,), *[(768,)] * 6] * 2
ROUNDS = 15
_SETTINGS: dict[str, Any] = {"lr": 0.05, "weight_decay": 0.5}
_STEPS = 3


class _Case(NamedTuple):
    dtype: torch.dtype
    options: dict[str, Any]
    max_grad_norm: float | None = None


CASES = {
    "fp32": _Case(torch.float32, {}),
    "fp32, clipped, capturable": _Case(torch.float32, {"capturable": True}, 1.0),
    "bf16": _Case(torch.bfloat16, {}),
    "bf16, master": _Case(torch.bfloat16, {"master_weights": True}),
    "bf16, remainder": _Case(torch.bfloat16, {"master_weights": "remainder"}),
    "bf16, stochastic": _Case(torch.bfloat16, {"stochastic_rounding": True}),
}
HEADER = ("AdamW", "target", "route", "check", "ms", "fused=True ms", "NpuFusedAdamW ms")


def targets_for(device: str) -> list[str]:
    return [AUTOMATIC.get(device, "inductor"), *["triton"] * (device == "npu")]


def report_rows(device: str) -> Iterator[tuple[str, ...]]:
    """A row under `HEADER` for each case and target."""
    for label, case in CASES.items():
        for target in targets_for(device):
            with warnings.catch_warnings():
                warnings.simplefilter("error", FallbackWarning)
                try:
                    yield label, target, *_measure(case, target, device)
                except Exception as error:  # The report is for machines on which something is wrong.
                    outcome = "MISMATCH" if is_mismatch(error) else "unavailable"
                    yield label, target, summary(error).replace("|", "/"), outcome, "", "", ""


def _measure(case: _Case, target: str, device: str) -> tuple[str, ...]:
    def ours(target: str, device: str) -> Any:
        optimizer = AdamW(_parameters(case.dtype, device), **_SETTINGS, **case.options)
        return compile_step(optimizer, target, case.max_grad_norm, strict=True)

    optimizer, reference = ours(target, device), ours("eager", "cpu")
    start = _weights(reference)
    for _ in range(_STEPS):
        optimizer.step()
        reference.step()
    expected = _weights(reference)
    error = ((_weights(optimizer) - expected).norm() / (expected - start).norm()).item()
    # Of the update. A 16-bit weight that rounds the other way is off by a twentieth of it.
    check = f"{'ok' if error < (1e-4 if case.dtype == torch.float32 else 1e-2) else 'MISMATCH'} {error:.0e}"

    steps = {"ours": optimizer.step, "fused": _peer(torch.optim.AdamW, case, device, fused=True)}
    if device == "npu" and case.dtype == torch.float32:  # It refuses bf16.
        steps["npu"] = _peer(importlib.import_module("torch_npu.optim").NpuFusedAdamW, case, device)
    timings = time_interleaved(steps, device, lambda: None, ROUNDS)
    times = (
        format_ms(timings[name].median_s) if name in timings else "" for name in ("ours", "fused", "npu")
    )
    return ", ".join(bucket.route or bucket.target for bucket in explain(optimizer).buckets), check, *times


def _peer(cls: Any, case: _Case, device: str, **options: Any) -> Callable[[], None]:
    """Peers have no masters, so they step the weights as they are."""
    params = _parameters(case.dtype, device)
    optimizer = cls(params, **_SETTINGS, **options)

    def step() -> None:
        if case.max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(params, case.max_grad_norm)
        optimizer.step()

    step()
    return step


def _parameters(dtype: torch.dtype, device: str) -> list[torch.Tensor]:
    generator, params = torch.Generator().manual_seed(0), []
    for shape in SHAPES:
        weight, grad = (torch.randn(shape, generator=generator).to(device, dtype) for _ in range(2))
        params.append(weight.requires_grad_())
        weight.grad = grad
    return params


def _weights(optimizer: torch.optim.Optimizer) -> torch.Tensor:
    return torch.cat(
        [param.detach().flatten().cpu() for param in optimizer.param_groups[0]["params"]]
    ).float()
