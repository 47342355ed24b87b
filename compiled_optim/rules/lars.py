"""LARS (You et al., 2017), and LARC with `trust_clip`, as timm defines them."""

from typing import Any

import torch
from torch import Tensor

from compiled_optim.rules.rule import Group
from compiled_optim.rules.sgd import SGDRule
from compiled_optim.rules.terms import as_bool, trust_ratio


class LarsRule(SGDRule):
    trust_clip: bool = False
    # Whether the gradient is scaled to the weight's norm. Groups without decay, such as biases, are not.
    adapts: bool = True

    @classmethod
    def choices(cls, group: Group) -> dict[str, Any]:
        adapts = group["always_adapt"] or as_bool(group["weight_decay"] != 0)
        return {**super().choices(group), "adapts": adapts, "l2_decay": False}

    def sparse_refusal(self, group: Group) -> str | None:
        return "Lars does not support sparse gradients"

    def update(  # type: ignore[override]
        self, param: Tensor, grad: Tensor, *buffer: Tensor,
        lr: Tensor, momentum: Tensor, dampening: Tensor, weight_decay: Tensor, step: Tensor,
        trust_coeff: Tensor, eps: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        if self.adapts:
            weight_norm, grad_norm = param.norm(), grad.norm()
            ratio = trust_coeff * weight_norm / (grad_norm + weight_norm * weight_decay + eps)
            ratio = trust_ratio(weight_norm, grad_norm, ratio)
            if self.trust_clip:
                ratio = torch.where(ratio < lr, ratio / lr, 1.0)
            grad = (grad + weight_decay * param) * ratio
        return super().update(
            param,
            grad,
            *buffer,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            step=step,
        )
