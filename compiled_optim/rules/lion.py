"""Lion (Chen et al., 2023)."""

from torch import Tensor

from compiled_optim.ir.ops import portable_lerp
from compiled_optim.rules.terms import CautiousRule, shrunk


class LionRule(CautiousRule):
    state_keys = ("exp_avg",)
    counts_steps = False

    def update(
        self, param: Tensor, grad: Tensor, exp_avg: Tensor,
        *, lr: Tensor, beta1: Tensor, beta2: Tensor, weight_decay: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        direction = self.masked(portable_lerp(exp_avg, grad, 1 - beta1).sign(), grad)
        return shrunk(param, lr, weight_decay) - lr * direction, portable_lerp(exp_avg, grad, 1 - beta2)
