"""RMSprop (Hinton, 2012) and its centered form (Graves, 2013), as torch.optim defines them."""

from typing import Any

from torch import Tensor

from compiled_optim.ir.ops import portable_lerp
from compiled_optim.rules.rule import Group
from compiled_optim.rules.terms import WeightDecayRule, as_bool, mean_square


class RMSpropRule(WeightDecayRule):
    has_momentum: bool
    centered: bool
    second_moments = ("square_avg",)

    @classmethod
    def choices(cls, group: Group) -> dict[str, Any]:
        return {**super().choices(group), "has_momentum": as_bool(group["momentum"] > 0)}

    @property
    def state_keys(self) -> tuple[str, ...]:
        buffer = ("momentum_buffer",) if self.has_momentum else ()
        return ("square_avg", *buffer, "grad_avg") if self.centered else ("square_avg", *buffer)

    @property
    def wide_keys(self) -> tuple[str, ...]:
        """If both averages were rounded, the centered variance could be negative."""
        return ("square_avg", "grad_avg") if self.centered else ()

    def update(
        self, param: Tensor, grad: Tensor, square_avg: Tensor, *optional: Tensor,
        lr: Tensor, alpha: Tensor, eps: Tensor, weight_decay: Tensor, momentum: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        grad = self.with_l2_decay(grad, param, weight_decay)
        variance = square_avg = mean_square(square_avg, grad, alpha)
        state = list(optional)
        if self.centered:
            grad_avg = state[-1] = portable_lerp(state[-1], grad, 1 - alpha)
            variance = square_avg - grad_avg * grad_avg
        change = grad / (variance.sqrt() + eps)
        if self.has_momentum:
            change = state[0] = momentum * state[0] + change
        return param - lr * change, square_avg, *state
