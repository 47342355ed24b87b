"""Schedule-free AdamW (Defazio et al., 2024).

`z` takes Adam's steps, `x` is its weighted average, and gradients are taken at `y`, between the two. The
parameter holds `y` while it trains, so `x` needs no memory.
"""

from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir.ops import portable_lerp
from compiled_optim.rules.rule import Group
from compiled_optim.rules.terms import (
    DecoupledDecayRule,
    bias_correction,
    mean_square,
    python_max,
    where,
)


def averaging(
    *, lr: Any, warmup_steps: Any, r: Any, weight_lr_power: Any, lr_max: Any, step: Any
) -> tuple[Any, Any, Any]:
    """Returns this step's lr, the largest lr so far, and the step's weight in the average.

    It takes numbers or tensors.
    """
    lr = lr * (step / where(step - 1 < warmup_steps, warmup_steps, step))
    lr_max = python_max(lr_max, lr)
    return lr, lr_max, step**r * lr_max**weight_lr_power


class AdamWScheduleFreeRule(DecoupledDecayRule):
    """The optimizer advances the group's `lr_max` and `weight_sum`, also if it has no gradient."""

    state_keys = ("z", "exp_avg_sq")
    second_moments = ("exp_avg_sq",)
    wide_keys = ("z",)  # It is a copy of the weights.

    def initial(self, group: Group) -> dict[str, Any]:
        return {"z": lambda weight: weight}

    def update(
        self, y: Tensor, grad: Tensor, z: Tensor, exp_avg_sq: Tensor,
        *, lr: Tensor, beta1: Tensor, beta2: Tensor, eps: Tensor, weight_decay: Tensor, warmup_steps: Tensor,
        r: Tensor, weight_lr_power: Tensor, lr_max: Tensor, weight_sum: Tensor, step: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        # Before the first real step, `z` follows the weights, which may be loaded after the state is made.
        z = torch.where(lr_max > 0, z, y)
        lr, _, weight = averaging(
            lr=lr, warmup_steps=warmup_steps, r=r, weight_lr_power=weight_lr_power, lr_max=lr_max, step=step
        )
        share = torch.where(weight_sum + weight == 0, 0.0, weight / (weight_sum + weight))
        exp_avg_sq = mean_square(exp_avg_sq, grad, beta2)
        update = grad / (exp_avg_sq.sqrt() * bias_correction(beta2, step).rsqrt() + eps)
        direction = self.where_decayed(y, update, update + weight_decay * y, update)
        y = portable_lerp(y, z, share) - lr * (1 - beta1 * (1 - share)) * direction
        return y, z - lr * direction, exp_avg_sq
