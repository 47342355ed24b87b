"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019), as torch.optim defines them."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from compiled_optim.kernel.formulas import portable_lerp
from compiled_optim.rules.rule import Group, Rule


@dataclass(frozen=True)
class AdamRule(Rule):
    # Without L2 decay the formula decays the weight, by an exact factor of 1 if the decay is 0.
    l2_decay: bool
    amsgrad: bool
    maximize: bool

    @classmethod
    def for_group(cls, group: Group) -> Self:
        l2_decay = not group["decoupled_weight_decay"] and bool(group["weight_decay"] != 0)
        return cls(l2_decay, bool(group["amsgrad"]), bool(group["maximize"]))

    @property
    def state_keys(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if self.amsgrad else ("exp_avg", "exp_avg_sq")

    def scalars(self, group: Group, steps_taken: Any) -> dict[str, Any]:
        return {
            "lr": group["lr"],
            "beta1": group["betas"][0],
            "beta2": group["betas"][1],
            "eps": group["eps"],
            "weight_decay": group["weight_decay"],
            "steps_taken": steps_taken,
        }

    def sparse_refusal(self, group: Group) -> str | None:
        return "Adam does not support sparse gradients, please consider SparseAdam instead"

    def update(
        self,
        param: Tensor,
        grad: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        max_exp_avg_sq: Tensor | None = None,
        *,
        lr: Tensor,
        beta1: Tensor,
        beta2: Tensor,
        eps: Tensor,
        weight_decay: Tensor,
        steps_taken: Tensor,
    ) -> tuple[Tensor, ...]:
        if self.maximize:
            grad = -grad
        if self.l2_decay:
            grad = grad + weight_decay * param
        else:
            param = param * (1 - lr * weight_decay)

        exp_avg = portable_lerp(exp_avg, grad, 1 - beta1)
        exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad * grad
        state = [exp_avg, exp_avg_sq]
        if max_exp_avg_sq is not None:
            state.append(torch.maximum(max_exp_avg_sq, exp_avg_sq))

        step = steps_taken + 1
        denominator = state[-1].sqrt() * (1 - beta2**step).rsqrt() + eps
        return param - lr / (1 - beta1**step) * exp_avg / denominator, *state
