"""RAdam (Liu et al., 2020), as torch.optim defines it."""

import torch
from torch import Tensor

from compiled_optim.ir.ops import portable_lerp
from compiled_optim.rules.terms import (
    CautiousRule,
    DecoupledDecayRule,
    WeightDecayRule,
    bias_correction,
    mean_square,
)


class RAdamRule(WeightDecayRule, CautiousRule, DecoupledDecayRule):
    state_keys = ("exp_avg", "exp_avg_sq")
    second_moments = ("exp_avg_sq",)

    def update(
        self, param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor,
        *, lr: Tensor, beta1: Tensor, beta2: Tensor, eps: Tensor, weight_decay: Tensor, step: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        decayed, grad = self.apply_decay(param, grad, lr, weight_decay)
        exp_avg = portable_lerp(exp_avg, grad, 1 - beta1)
        exp_avg_sq = mean_square(exp_avg_sq, grad, beta2)

        correction = bias_correction(beta2, step)
        limit = 2 / (1 - beta2) - 1
        rho = limit - 2 * step * beta2**step / correction
        rectified = (correction * (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)).sqrt()
        # Until the variance is tractable, this is SGD with momentum.
        rate = lr / bias_correction(beta1, step) * torch.where(rho > 5, rectified, 1.0)
        denominator = torch.where(rho > 5, exp_avg_sq.sqrt() + eps, 1.0)
        change = rate * self.apply_caution(exp_avg, grad) / denominator
        return self.apply_update(param, decayed, change), exp_avg, exp_avg_sq
