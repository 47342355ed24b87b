"""AdEMAMix (Pagliardini et al., 2024)."""

from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir.ops import portable_lerp
from compiled_optim.rules.rule import Group
from compiled_optim.rules.terms import (
    CautiousRule,
    DecoupledDecayRule,
    bias_correction,
    decayed_weight,
    mean_square,
)


def _half_life(beta: Tensor) -> Tensor:
    """An average's half-life, less a factor and an offset that cancel in the schedule."""
    return beta.log().reciprocal()


class AdEMAMixRule(CautiousRule, DecoupledDecayRule):
    state_keys = ("exp_avg", "exp_avg_sq", "exp_avg_slow")
    second_moments = ("exp_avg_sq",)
    wide_keys = ("exp_avg_slow",)  # It moves by 1e-4 a step, far less than a narrow format resolves.

    def scalars(self, group: Group) -> dict[str, Any]:
        warmups = {
            name: 1 if group[name] is None else group[name] for name in ("alpha_warmup", "beta3_warmup")
        }
        return {**super().scalars(group), **warmups}

    def update(
        self, param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, exp_avg_slow: Tensor,
        *, lr: Tensor, beta1: Tensor, beta2: Tensor, beta3: Tensor, alpha: Tensor, eps: Tensor,
        weight_decay: Tensor, alpha_warmup: Tensor, beta3_warmup: Tensor, step: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        alpha = alpha * (step / alpha_warmup).clamp(max=1.0)
        # During its warm-up, the slow average's half-life grows linearly from the fast one's.
        progress = step / beta3_warmup
        warming = ((1 - progress) * _half_life(beta1) + progress * _half_life(beta3)).reciprocal().exp()
        beta3 = torch.where(progress < 1, warming, beta3)
        exp_avg = portable_lerp(exp_avg, grad, 1 - beta1)
        exp_avg_sq = mean_square(exp_avg_sq, grad, beta2)
        exp_avg_slow = portable_lerp(exp_avg_slow, grad, 1 - beta3)
        mix = self.apply_caution(
            exp_avg * bias_correction(beta1, step).reciprocal() + alpha * exp_avg_slow, grad
        )
        root = exp_avg_sq.sqrt() * bias_correction(beta2, step).rsqrt()
        param = self.apply_update(param, decayed_weight(param, lr, weight_decay), lr * mix / (root + eps))
        return param, exp_avg, exp_avg_sq, exp_avg_slow
