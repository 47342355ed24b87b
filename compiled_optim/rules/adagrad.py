"""Adagrad (Duchi et al., 2011), as torch.optim defines it."""

from typing import Any

from torch import Tensor

from compiled_optim.rules.rule import Group
from compiled_optim.rules.terms import WeightDecayRule


class AdagradRule(WeightDecayRule):
    state_keys = ("sum",)
    second_moments = ("sum",)

    def initial(self, group: Group) -> dict[str, Any]:
        return {"sum": group["initial_accumulator_value"]}

    def sparse_refusal(self, group: Group) -> str | None:
        if self.l2_decay:
            return "weight_decay option is not compatible with sparse gradients"
        if group.get("capturable") or group.get("fused"):
            return "Adagrad does not support sparse gradients with capturable or fused"
        return None

    def update(
        self, param: Tensor, grad: Tensor, total: Tensor,
        *, lr: Tensor, lr_decay: Tensor, eps: Tensor, weight_decay: Tensor, step: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        grad = self.with_l2_decay(grad, param, weight_decay)
        total = total + grad * grad
        return param - lr / (1 + (step - 1) * lr_decay) * grad / (total.sqrt() + eps), total
