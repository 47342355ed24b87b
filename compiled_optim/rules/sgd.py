"""SGD with momentum (Sutskever et al., 2013), as torch.optim defines it."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from compiled_optim.rules.rule import Group, Rule


@dataclass(frozen=True)
class SGDRule(Rule):
    l2_decay: bool
    has_momentum: bool
    nesterov: bool
    maximize: bool
    dampened: bool
    capturable: bool

    @classmethod
    def for_group(cls, group: Group) -> Self:
        has_momentum = bool(group["momentum"] != 0)
        return cls(
            l2_decay=bool(group["weight_decay"] != 0),
            has_momentum=has_momentum,
            nesterov=has_momentum and bool(group["nesterov"]),
            maximize=bool(group["maximize"]),
            dampened=has_momentum and bool(group["dampening"] != 0),
            capturable=bool(group.get("capturable")),
        )

    @property
    def counts_steps(self) -> bool:
        """A capturable buffer can exist before any step was taken, and the first is not dampened."""
        return self.dampened and self.capturable

    @property
    def state_keys(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.has_momentum else ()

    def scalars(self, group: Group, steps_taken: Any) -> dict[str, Any]:
        return {
            "lr": group["lr"],
            "momentum": group["momentum"],
            "dampening": group["dampening"],
            "weight_decay": group["weight_decay"],
            "steps_taken": steps_taken,
        }

    def sparse_refusal(self, group: Group) -> str | None:
        if self.l2_decay or self.capturable or group["fused"]:
            return "SGD does not support sparse gradients with weight_decay, capturable or fused"
        return None

    def update(
        self,
        param: Tensor,
        grad: Tensor,
        buffer: Tensor | None = None,
        *,
        lr: Tensor,
        momentum: Tensor,
        dampening: Tensor,
        weight_decay: Tensor,
        steps_taken: Tensor,
    ) -> tuple[Tensor, ...]:
        if self.maximize:
            grad = -grad
        if self.l2_decay:
            grad = grad + weight_decay * param
        if buffer is None:
            return (param - lr * grad,)
        # The buffer starts as the first gradient: zeros plus an undampened one, by the same kernel.
        buffer = momentum * buffer + ((1 - dampening * steps_taken.sign()) * grad if self.dampened else grad)
        return param - lr * (grad + momentum * buffer if self.nesterov else buffer), buffer
