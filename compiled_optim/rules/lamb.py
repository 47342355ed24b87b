"""LAMB (You et al., 2020), as timm defines it."""

from typing import Any

from torch import Tensor

from compiled_optim.ir.ops import portable_lerp
from compiled_optim.rules.rule import Group
from compiled_optim.rules.terms import (
    CautiousRule,
    DecoupledDecayRule,
    as_bool,
    bias_correction,
    decayed_weight,
    mean_square,
    trust_ratio,
)


class LambRule(CautiousRule, DecoupledDecayRule):
    bias_correction: bool = True
    grad_averaging: bool = True
    trust_clip: bool = False
    decoupled_decay: bool = False
    # Whether the update is scaled to the weight's norm. Groups without decay, such as biases, are not.
    adapts: bool = True

    state_keys = ("exp_avg", "exp_avg_sq")
    second_moments = ("exp_avg_sq",)

    @classmethod
    def choices(cls, group: Group) -> dict[str, Any]:
        return {
            **super().choices(group),
            "adapts": group["always_adapt"] or as_bool(group["weight_decay"] != 0),
        }

    def update(
        self, param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor,
        *, lr: Tensor, beta1: Tensor, beta2: Tensor, eps: Tensor, weight_decay: Tensor, step: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        exp_avg = portable_lerp(exp_avg, grad, 1 - beta1) if self.grad_averaging else beta1 * exp_avg + grad
        exp_avg_sq = mean_square(exp_avg_sq, grad, beta2)
        mean, root = exp_avg, exp_avg_sq.sqrt()
        if self.bias_correction:
            mean = mean * bias_correction(beta1, step).reciprocal()
            root = root * bias_correction(beta2, step).rsqrt()
        update = self.apply_caution(mean / (root + eps), grad)
        if self.decoupled_decay:
            param = self.where_decayed(param, update, decayed_weight(param, lr, weight_decay), param)
        else:
            update = self.where_decayed(param, update, update + weight_decay * param, update)
        if self.adapts:
            weight_norm, update_norm = param.norm(), update.norm()
            ratio = trust_ratio(weight_norm, update_norm, weight_norm / update_norm)
            lr = lr * (ratio.clamp(max=1.0) if self.trust_clip else ratio)
        return param - lr * update, exp_avg, exp_avg_sq
