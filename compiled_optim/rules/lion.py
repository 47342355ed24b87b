"""Lion (Chen et al., 2023)."""

from torch import Tensor

from compiled_optim.ir.ops import portable_lerp
from compiled_optim.rules.terms import CautiousRule, DecoupledDecayRule, decayed_weight


class LionRule(CautiousRule, DecoupledDecayRule):
    state_keys = ("exp_avg",)
    counts_steps = False

    def update(
        self, param: Tensor, grad: Tensor, exp_avg: Tensor,
        *, lr: Tensor, beta1: Tensor, beta2: Tensor, weight_decay: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        direction = self.apply_caution(portable_lerp(exp_avg, grad, 1 - beta1).sign(), grad)
        param = self.apply_update(param, decayed_weight(param, lr, weight_decay), lr * direction)
        return param, portable_lerp(exp_avg, grad, 1 - beta2)
