"""Folds the gradient multiply and the 16-bit cast into our step, through ZeRO-3's branch for CPUAdam.

On that branch, the engine itself remembers that a sub-group's gradients were left unscaled.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from compiled_optim.frontends.one_pass import COPY_DTYPES, folded

# DeepSpeed 0.20.2 to 0.20.4.
RELIED_ON = {
    "step": 0xB1AFCA52,
    "_optimizer_step": 0x12808373,
    "unscale_and_clip_grads": 0xE89691B9,
    "_combined_grad_scale": 0xD8559956,
    "_apply_deferred_grad_scale": 0x3B8AABB0,
    "_reassign_or_swap_out_partitioned_parameters": 0xCF4BE95E,
}
_STAGING = "_compiled_optim_staging"


def replacements(zero: Any) -> dict[str, Any]:
    def factor_for(number: int, total_norm: Any) -> float:
        return float(1.0 / zero._combined_grad_scale(total_norm))

    def step_and_copy(number: int, factor: float) -> None:
        master, weights = zero.fp32_partitioned_groups_flat[number], zero.fp16_partitioned_groups_flat[number]
        if weights is None or weights.dtype not in COPY_DTYPES:  # They are on NVMe, or in fp32.
            with folded(zero.optimizer, {}, factor):
                zero._optimizer_step(number)
            return zero._reassign_or_swap_out_partitioned_parameters(number)
        buffer = weights.data if zero.offload_param and weights.is_cpu else _staging(zero, weights)
        with folded(zero.optimizer, {master: buffer}, factor):
            zero._optimizer_step(number)
        # It blocks, since the next sub-group reuses the buffer, and other streams gather these weights.
        weights.data.copy_(buffer)
        zero._unflatten_partitioned_parameters(number)

    return {
        "_grad_scale_for_cpu_adam": factor_for,
        "_can_copy_back_from_cpu_adam": lambda number: True,
        "_cpu_adam_step_and_copy_back": step_and_copy,
    }


def _staging(zero: Any, weights: Tensor) -> Tensor:
    """Host memory for these 16-bit weights. All sub-groups share it."""
    if _STAGING not in vars(zero):
        largest = max(master.numel() for master in zero.fp32_partitioned_groups_flat)
        memory = torch.empty(largest, dtype=torch.bfloat16, device="cpu")
        if zero.offload_optimizer_pin_memory:
            memory = sys.modules["deepspeed.accelerator"].get_accelerator().pin_memory(memory)
        setattr(zero, _STAGING, memory)
    return getattr(zero, _STAGING)[: weights.numel()].view(weights.dtype)
