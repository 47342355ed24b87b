"""NAdam (Dozat, 2016), as torch.optim defines it."""

import math
from typing import Any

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


def _momentum(beta1: Tensor, momentum_decay: Tensor, step: Tensor) -> Tensor:
    return beta1 * (1 - 0.5 * (math.log(0.96) * momentum_decay * step).exp())


class NAdamRule(WeightDecayRule, CautiousRule, DecoupledDecayRule):
    state_keys = ("exp_avg", "exp_avg_sq")
    number_keys = ("mu_product",)
    second_moments = ("exp_avg_sq",)

    def initial(self, group: Group) -> dict[str, Any]:
        return {"mu_product": 1.0}

    def update(
        self, param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor,
        *, lr: Tensor, beta1: Tensor, beta2: Tensor, eps: Tensor, weight_decay: Tensor,
        momentum_decay: Tensor, mu_product: Tensor, step: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        decayed, grad = self.apply_decay(param, grad, lr, weight_decay)
        exp_avg = portable_lerp(exp_avg, grad, 1 - beta1)
        exp_avg_sq = mean_square(exp_avg_sq, grad, beta2)

        mu, mu_next = _momentum(beta1, momentum_decay, step), _momentum(beta1, momentum_decay, step + 1)
        product = mu_product * mu
        change = lr * (1 - mu) / (1 - product) * grad + lr * mu_next / (1 - product * mu_next) * exp_avg
        root = exp_avg_sq.sqrt() * bias_correction(beta2, step).rsqrt()
        return (
            self.apply_update(param, decayed, self.apply_caution(change, grad) / (root + eps)),
            exp_avg,
            exp_avg_sq,
        )

    def advance(
        self, *, beta1: Tensor, momentum_decay: Tensor, mu_product: Tensor, step: Tensor
    ) -> tuple[Tensor, ...]:
        return (mu_product * _momentum(beta1, momentum_decay, step),)
