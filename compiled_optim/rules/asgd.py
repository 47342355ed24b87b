"""Averaged SGD (Polyak and Juditsky, 1992), as torch.optim defines it."""

from typing import Any

import torch
from torch import Tensor

from compiled_optim.rules.rule import Group
from compiled_optim.rules.terms import WeightDecayRule, decayed_weight


class ASGDRule(WeightDecayRule):
    state_keys = ("ax",)
    number_keys = ("eta", "mu")
    wide_keys = ("ax",)  # The averaged weights are the result of the training.

    def initial(self, group: Group) -> dict[str, Any]:
        return {"eta": group["lr"], "mu": 1.0}

    def update(
        self, param: Tensor, grad: Tensor, average: Tensor,
        *, lambd: Tensor, weight_decay: Tensor, eta: Tensor, mu: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        param = decayed_weight(param, eta, lambd) - eta * self.with_l2_decay(grad, param, weight_decay)
        return param, torch.where(mu == 1, param, average + (param - average) * mu)

    def advance(
        self, *, lr: Tensor, lambd: Tensor, alpha: Tensor, t0: Tensor, step: Tensor
    ) -> tuple[Tensor, ...]:
        return lr / (1 + lambd * lr * step) ** alpha, (step - t0).clamp(min=1.0).reciprocal()
