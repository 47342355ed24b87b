"""Muon (Jordan et al., 2024), as torch.optim defines it."""

import math
from typing import Any

from torch import Tensor

from compiled_optim.ir.ops import portable_lerp
from compiled_optim.rules.adam import AdamRule
from compiled_optim.rules.newton_schulz import orthogonalise
from compiled_optim.rules.rule import Group, Rule
from compiled_optim.rules.terms import shrunk


class MuonRule(Rule):
    nesterov: bool
    ns_coefficients: tuple[float, ...]
    ns_steps: int
    eps: float
    adjust_lr_fn: str | None
    # Whether all dimensions after the first make one. If not, leading ones stack matrices. None: from 4 on.
    flatten: bool | None = None

    state_keys = ("momentum_buffer",)
    counts_steps = False

    @classmethod
    def choices(cls, group: Group) -> dict[str, Any]:
        return {
            **super().choices(group),
            "ns_coefficients": tuple([float(c) for c in group["ns_coefficients"]]),
        }

    @classmethod
    def for_group(cls, group: Group) -> Rule:
        if group.get("algorithm") == "adamw":
            return AdamRule.for_group({**group, "decoupled_weight_decay": True})
        return cls(**cls.choices(group))

    def update(
        self,
        param: Tensor,
        grad: Tensor,
        buffer: Tensor,
        *,
        lr: Tensor,
        momentum: Tensor,
        weight_decay: Tensor,
    ) -> tuple[Tensor, ...]:
        buffer = portable_lerp(buffer, grad, 1 - momentum)
        update = portable_lerp(grad, buffer, momentum) if self.nesterov else buffer
        if param.dim() > 3 if self.flatten is None else self.flatten:
            update = update.flatten(1)
        rows, columns = update.shape[-2:]
        if self.adjust_lr_fn == "match_rms_adamw":
            ratio = 0.2 * math.sqrt(max(rows, columns))
        else:
            ratio = math.sqrt(max(1, rows / max(columns, 1)))
        update = orthogonalise(update, list(self.ns_coefficients), self.ns_steps, self.eps, ratio)
        return shrunk(param, lr, weight_decay) - lr * update.reshape(param.shape), buffer
