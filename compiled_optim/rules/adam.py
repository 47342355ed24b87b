"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019), as torch.optim defines them."""

import torch
from torch import Tensor

from compiled_optim.ir.ops import portable_lerp
from compiled_optim.rules.rule import Group
from compiled_optim.rules.terms import (
    CautiousRule,
    DecoupledDecayRule,
    WeightDecayRule,
    bias_correction,
    mean_square,
)


class AdamRule(WeightDecayRule, CautiousRule, DecoupledDecayRule):
    """Adam, or AdamW if the group has `decoupled_weight_decay`. A variant can override `change` alone."""

    amsgrad: bool = False
    bias_correction: bool = True
    # Only for the name: without decay the formulas are the same.
    decoupled_weight_decay: bool = False
    second_moments = ("exp_avg_sq", "max_exp_avg_sq")

    @property
    def state_keys(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if self.amsgrad else ("exp_avg", "exp_avg_sq")

    @property
    def name(self) -> str:
        return "AdamW" if type(self) is AdamRule and self.decoupled_weight_decay else super().name

    def sparse_refusal(self, group: Group) -> str | None:
        return "Adam does not support sparse gradients, please consider SparseAdam instead"

    def update(
        self, param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, largest: Tensor | None = None,
        *, lr: Tensor, beta1: Tensor, beta2: Tensor, eps: Tensor, weight_decay: Tensor, step: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        decayed, grad = self.apply_decay(param, grad, lr, weight_decay)
        exp_avg = portable_lerp(exp_avg, grad, 1 - beta1)
        exp_avg_sq = mean_square(exp_avg_sq, grad, beta2)
        state = [exp_avg, exp_avg_sq]
        if largest is not None:
            state.append(torch.maximum(largest, exp_avg_sq))

        root = state[-1].sqrt()
        if self.bias_correction:
            lr, root = lr / bias_correction(beta1, step), root * bias_correction(beta2, step).rsqrt()
        return self.apply_update(
            param, decayed, self.change(lr, self.apply_caution(exp_avg, grad), root, eps)
        ), *state

    def change(self, lr: Tensor, exp_avg: Tensor, root: Tensor, eps: Tensor) -> Tensor:
        """The amount to subtract from the weight. `lr` and `root` include the bias corrections."""
        return lr * exp_avg / (root + eps)
