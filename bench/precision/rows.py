"""The ways to run AdamW on 16-bit weights that `bench.precision` compares: our formats and the peers."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import compiled_optim as co
from bench.shared.case import Case
from bench.shared.footprint import Footprint, bytes_of
from bench.shared.optimizers import OPTIMIZERS
from bench.shared.rows import Stepper
from bench.shared.storage import FP8, STORAGE

# HeavyBall's default betas are not torch's.
ADAMW: dict[str, Any] = {**OPTIMIZERS["adamw"].options, "betas": (0.9, 0.999)}

# Relative to the update, which is a third of a weight. Three roundings of a bf16 weight come to about 1% of
# it, and moments with 3 bits of mantissa to about 3%. Leaving out the weight decay comes to 9%.
BOUND_16_BIT = 0.025
BOUND_8_BIT = 0.06


@dataclass(frozen=True)
class PrecisionRow:
    label: str
    build: Callable[[Case, list[torch.Tensor]], Stepper]
    # Only to tell beforehand whether the rows fit in memory. The table has the measured figure.
    planned_bytes: int
    bound: float = BOUND_16_BIT
    # With a whole fp32 copy, a step need not read the weights.
    whole_master: bool = False
    # The bytes that its passes read and write, where we know the passes.
    traffic: Callable[[Footprint, torch.optim.Optimizer], int] | None = None
    dtype: str = "bf16"
    module: str | None = None


def ours(case: Case, parameters: list[torch.Tensor], **options: Any) -> Stepper:
    optimizer = co.compile_step(co.AdamW(parameters, **{**ADAMW, **options}), target=case.target, strict=True)
    return Stepper(optimizer, optimizer.step)


def our_traffic(footprint: Footprint, optimizer: torch.optim.Optimizer) -> int:
    """Scaled moments take a first pass, which reads them and the gradients to find the new scales."""
    moments = [state[key] for state in optimizer.state.values() for key in OPTIMIZERS["adamw"].state_keys]
    scaled = bytes_of([moment for moment in moments if moment.dtype in (torch.float16, FP8)])
    return footprint.one_pass + (footprint.gradients + scaled if scaled else 0)


def fused_on_masters(case: Case, parameters: list[torch.Tensor]) -> Stepper:
    weights = [param.detach() for param in parameters]
    gradients = [param.grad for param in parameters if param.grad is not None]
    masters = [weight.float() for weight in weights]
    wide_gradients = [torch.empty_like(master) for master in masters]
    for master, gradient in zip(masters, wide_gradients, strict=True):
        master.grad = gradient
    optimizer = torch.optim.AdamW(masters, fused=True, **ADAMW)

    def step() -> None:
        torch._foreach_copy_(wide_gradients, gradients)
        optimizer.step()
        torch._foreach_copy_(weights, masters)

    return Stepper(optimizer, step)


def copying_traffic(footprint: Footprint, optimizer: torch.optim.Optimizer) -> int:
    up = footprint.gradients + footprint.gradient_copies
    update = footprint.gradient_copies + 2 * footprint.state
    down = bytes_of(optimizer.param_groups[0]["params"]) + footprint.weights
    return up + update + down


def _peer(
    label: str, module: str, name: str, planned_bytes: int, bound: float, **options: Any
) -> PrecisionRow:
    def build(case: Case, parameters: list[torch.Tensor]) -> Stepper:
        optimizer = getattr(importlib.import_module(module), name)(parameters, **ADAMW, **options)
        return Stepper(optimizer, optimizer.step)

    return PrecisionRow(label, build, planned_bytes, bound, module=module)


def _our_row(name: str, label: str, planned_bytes: int, **fields: Any) -> dict[str, PrecisionRow]:
    build = partial(ours, **STORAGE[name])
    return {name: PrecisionRow(f"ours: {label}", build, planned_bytes, traffic=our_traffic, **fields)}


PRECISION_ROWS = {
    "torch": PrecisionRow(
        "torch fused on fp32 masters", fused_on_masters, 20, whole_master=True, traffic=copying_traffic
    ),
    **_our_row("master", "fp32 master, fp32 moments", 16, whole_master=True),
    **_our_row("remainder", "remainder, fp32 moments", 14),
    **_our_row("remainder-bf16", "remainder, bf16 moments", 10),
    **_our_row("remainder-fp16", "remainder, scaled fp16 moments", 10),
    **_our_row("remainder-fp8", "remainder, fp8 moments", 8, bound=BOUND_8_BIT),
    **_our_row("remainder-int8", "remainder, int8 moments", 8, bound=BOUND_8_BIT),
    **_our_row("stochastic-bf16", "stochastic, bf16 moments", 8),
    **_our_row("stochastic-fp8", "stochastic, fp8 moments", 6, bound=BOUND_8_BIT),
    **_our_row("stochastic-int8", "stochastic, int8 moments", 6, bound=BOUND_8_BIT),
    **_our_row("fp16-weights", "fp16 weights, defaults", 16, whole_master=True, dtype="fp16"),
    "torchao-8bit": _peer("torchao AdamW8bit", "torchao.optim", "AdamW8bit", 6, BOUND_8_BIT),
    "torchao-fp8": _peer("torchao AdamWFp8", "torchao.optim", "AdamWFp8", 6, BOUND_8_BIT),
    # By default it drops the gradients, and compiles one graph of all tensors, which takes minutes.
    "heavyball": _peer(
        "HeavyBall AdamW", "heavyball", "AdamW", 12, BOUND_16_BIT, consume_grad=False, multi_tensor=False
    ),
}


def import_problem(row: PrecisionRow) -> str | None:
    if row.module is not None:
        try:
            importlib.import_module(row.module)
        except ImportError as error:
            return f"{error}. Install it with: pip install {row.module.partition('.')[0]}"
    return None
