"""SGD with momentum (Sutskever et al., 2013), as torch.optim defines it."""

from typing import Any

from torch import Tensor

from compiled_optim.rules.rule import Group
from compiled_optim.rules.terms import DecoupledDecayRule, WeightDecayRule, as_bool, decayed_weight


class SGDRule(WeightDecayRule, DecoupledDecayRule):
    has_momentum: bool
    nesterov: bool
    dampened: bool
    capturable: bool = False
    # Transformer Engine's `wd_after_momentum`.
    decoupled_weight_decay: bool = False
    needs_exact_count = False

    @classmethod
    def choices(cls, group: Group) -> dict[str, Any]:
        has_momentum = as_bool(group["momentum"] != 0)
        return {
            **super().choices(group),
            "has_momentum": has_momentum,
            "nesterov": has_momentum and bool(group["nesterov"]),
            "dampened": has_momentum and as_bool(group["dampening"] != 0),
        }

    @property
    def counts_steps(self) -> bool:
        """The first step is not dampened.

        A capturable buffer can exist before it, so only a count can tell.
        """
        return self.dampened and self.capturable

    @property
    def state_keys(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.has_momentum else ()

    def sparse_refusal(self, group: Group) -> str | None:
        if self.l2_decay or self.capturable or group.get("fused"):
            return "SGD does not support sparse gradients with weight_decay, capturable or fused"
        return None

    def update(
        self, param: Tensor, grad: Tensor, buffer: Tensor | None = None,
        *, lr: Tensor, momentum: Tensor, dampening: Tensor, weight_decay: Tensor, step: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        grad = self.with_l2_decay(grad, param, weight_decay)
        decayed = decayed_weight(param, lr, weight_decay) if self.decoupled_weight_decay else param
        if buffer is None:
            return (self.apply_update(param, decayed, lr * grad),)
        # The first step must set the buffer to the gradient. It starts at zero, so that step is not dampened.
        buffer = momentum * buffer + ((1 - dampening * (step - 1).sign()) * grad if self.dampened else grad)
        change = lr * (grad + momentum * buffer if self.nesterov else buffer)
        return self.apply_update(param, decayed, change), buffer
