"""Adamax (Kingma and Ba, 2015), as torch.optim defines it."""

import torch
from torch import Tensor

from compiled_optim.ir.ops import portable_lerp
from compiled_optim.rules.terms import CautiousRule, WeightDecayRule, bias_correction


class AdamaxRule(WeightDecayRule, CautiousRule):
    state_keys = ("exp_avg", "exp_inf")
    second_moments = ("exp_inf",)

    def update(
        self, param: Tensor, grad: Tensor, exp_avg: Tensor, exp_inf: Tensor,
        *, lr: Tensor, beta1: Tensor, beta2: Tensor, eps: Tensor, weight_decay: Tensor, step: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        grad = self.with_l2_decay(grad, param, weight_decay)
        exp_avg = portable_lerp(exp_avg, grad, 1 - beta1)
        exp_inf = torch.maximum(beta2 * exp_inf, grad.abs() + eps)
        return (
            param - lr / bias_correction(beta1, step) * self.apply_caution(exp_avg, grad) / exp_inf,
            exp_avg,
            exp_inf,
        )
