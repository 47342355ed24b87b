"""Adafactor (Shazeer and Stern, 2018), as torch.optim defines it."""

from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir.ops import portable_lerp
from compiled_optim.ir.stages import StateShape
from compiled_optim.rules.rule import WIDENED, Group
from compiled_optim.rules.terms import DecoupledDecayRule, decayed_weight


class AdafactorRule(DecoupledDecayRule):
    factored: bool = False
    weight_dtype: torch.dtype = torch.float32

    second_moments = ("variance",)

    @classmethod
    def param_choices(cls, param: Tensor) -> dict[str, Any]:
        return {"factored": param.dim() > 1, "weight_dtype": param.dtype}

    @property
    def state_keys(self) -> tuple[str, ...]:
        return ("row_var", "col_var") if self.factored else ("variance",)

    @property
    def state_shapes(self) -> dict[str, StateShape]:
        return {"row_var": "rows", "col_var": "columns"} if self.factored else {}

    def scalars(self, group: Group) -> dict[str, Any]:
        eps1, eps2 = group["eps"]
        if eps1 is None:  # The eps of a 16-bit dtype would be larger than ordinary gradients.
            is_widened = group.get(WIDENED) and self.weight_dtype != torch.float64
            eps1 = torch.finfo(torch.float32 if is_widened else self.weight_dtype).eps
        return super().scalars({**group, "eps1": eps1, "eps2": eps2})

    def update(
        self, param: Tensor, grad: Tensor, *averages: Tensor,
        lr: Tensor, beta2_decay: Tensor, eps1: Tensor, eps2: Tensor, d: Tensor, weight_decay: Tensor,
        step: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        square = grad * grad
        means = [square.mean(-1, keepdim=True), square.mean(-2, keepdim=True)] if self.factored else [square]
        state = [portable_lerp(old, new, step**beta2_decay) for old, new in zip(averages, means, strict=True)]
        variance = state[0]
        if self.factored:
            variance = variance / torch.maximum(variance.mean(-2, keepdim=True), eps1) * state[1]
        variance = torch.maximum(variance, eps1 * eps1)
        size = torch.maximum((param * param).mean().sqrt(), eps2) * torch.minimum(lr, step.rsqrt())
        size = size / ((square / variance).mean().sqrt() / d).clamp(min=1.0)
        return self.apply_update(
            param, decayed_weight(param, lr, weight_decay), size * grad / variance.sqrt()
        ), *state
