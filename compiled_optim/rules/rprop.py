"""Rprop (Riedmiller and Braun, 1993), as torch.optim defines it."""

from typing import Any

import torch
from torch import Tensor

from compiled_optim.rules.rule import Group, Rule


class RpropRule(Rule):
    state_keys = ("prev", "step_size")
    wide_keys = ("step_size",)  # It spans eight orders of magnitude, and is the update itself.

    def initial(self, group: Group) -> dict[str, Any]:
        return {"step_size": group["lr"]}

    def scalars(self, group: Group) -> dict[str, Any]:
        (shrink, grow), (smallest, largest) = group["etas"], group["step_sizes"]
        return {"shrink": shrink, "grow": grow, "smallest": smallest, "largest": largest}

    def update(
        self, param: Tensor, grad: Tensor, previous: Tensor, size: Tensor,
        *, shrink: Tensor, grow: Tensor, smallest: Tensor, largest: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        agreement = grad * previous
        size = torch.where(agreement > 0, size * grow, torch.where(agreement < 0, size * shrink, size))
        size = torch.minimum(torch.maximum(size, smallest), largest)
        grad = torch.where(agreement < 0, 0.0, grad)
        return param - grad.sign() * size, grad, size
