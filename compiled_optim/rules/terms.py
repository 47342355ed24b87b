"""Terms that several rules share."""

from typing import Any

import torch
from torch import Tensor

from compiled_optim.rules.rule import Group, Rule


def as_bool(condition: Any) -> bool:
    """`bool(condition)`, which Dynamo in torch 2.7 cannot trace once a hyperparameter has changed."""
    return True if condition else False  # noqa: SIM210


def where(condition: Any, chosen: Any, other: Any) -> Any:
    """`torch.where` that also takes plain numbers."""
    if isinstance(condition, Tensor):
        return torch.where(condition, chosen, other)
    return chosen if condition else other


def python_max(value: Any, other: Any) -> Any:
    """The larger value. Like Python's `max`, it ignores a NaN in second place."""
    return where(other > value, other, value)


def mean_square(average: Tensor, value: Tensor, beta: Tensor) -> Tensor:
    return beta * average + (1 - beta) * value * value


def bias_correction(beta: Tensor, step: Tensor) -> Tensor:
    """`1 - beta**step`, written without cancellation, so that an NPU can compute it in fp32."""
    return -(step * beta.log()).expm1()


def decayed_weight(param: Tensor, lr: Tensor, weight_decay: Tensor) -> Tensor:
    """Decoupled decay (Loshchilov and Hutter, 2019). The factor is exactly 1 if the decay is 0."""
    return param * (1 - lr * weight_decay)


def trust_ratio(weight_norm: Tensor, other_norm: Tensor, ratio: Tensor) -> Tensor:
    """`ratio`, or 1 where either norm is 0, as for a layer that starts at zero."""
    return torch.where((weight_norm > 0) & (other_norm > 0), ratio, 1.0)


class CautiousRule(Rule):
    """A rule with `cautious` (Liang et al., 2024), scaled as in timm."""

    cautious: bool = False

    def apply_caution(self, update: Tensor, grad: Tensor) -> Tensor:
        """Zero the elements whose sign differs from the gradient's, and scale the rest up to compensate."""
        if not self.cautious:
            return update
        agrees = (update * grad > 0).to(update.dtype)
        return update * (agrees * agrees.mean().clamp(min=1e-3).reciprocal())


class DecoupledDecayRule(Rule):
    """A rule with decoupled decay, and so with `cautious_weight_decay` (Chen et al., 2025)."""

    cautious_weight_decay: bool = False

    def where_decayed(self, param: Tensor, change: Tensor, decayed: Tensor, spared: Tensor) -> Tensor:
        """`decayed`, but under cautious decay `spared` where `-change` moves a weight away from zero."""
        return torch.where(change * param >= 0, decayed, spared) if self.cautious_weight_decay else decayed

    def apply_update(self, param: Tensor, decayed: Tensor, change: Tensor) -> Tensor:
        """The new weight: `decayed - change`, or `param - change` where cautious decay spares it."""
        return self.where_decayed(param, change, decayed, param) - change


class WeightDecayRule(Rule):
    """A rule with `weight_decay`: added to the gradient, unless the group has `decoupled_weight_decay`."""

    l2_decay: bool

    @classmethod
    def choices(cls, group: Group) -> dict[str, Any]:
        l2_decay = not group.get("decoupled_weight_decay") and as_bool(group["weight_decay"] != 0)
        if l2_decay and group.get("cautious_weight_decay"):
            raise ValueError("cautious_weight_decay needs decoupled decay, but this one joins the gradient")
        return {**super().choices(group), "l2_decay": l2_decay}

    def with_l2_decay(self, grad: Tensor, param: Tensor, weight_decay: Tensor) -> Tensor:
        return grad + weight_decay * param if self.l2_decay else grad

    def apply_decay(
        self, param: Tensor, grad: Tensor, lr: Tensor, weight_decay: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The weight and the gradient after either kind of decay."""
        if self.l2_decay:
            return param, self.with_l2_decay(grad, param, weight_decay)
        return decayed_weight(param, lr, weight_decay), grad
