"""Prodigy (Mishchenko and Defazio, 2024): Adam, whose step size `d` estimates the distance to a solution."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir.stages import Shape, StateShape
from compiled_optim.rules.rule import Group
from compiled_optim.rules.terms import (
    DecoupledDecayRule,
    WeightDecayRule,
    as_bool,
    bias_correction,
    mean_square,
    python_max,
)


@dataclass(frozen=True)
class _SampleShape:
    stride: int

    def __call__(self, shape: Shape) -> Shape:
        return (math.ceil(math.prod(shape) / self.stride),)


class ProdigyRule(WeightDecayRule, DecoupledDecayRule):
    """`top_lr` is the largest `lr` of all groups.

    A group with `lr` 0 keeps its state and does not affect `d`.
    """

    has_momentum: bool = True
    has_beta3: bool = False
    use_bias_correction: bool = False
    safeguard_warmup: bool = False
    slice_p: int = 1

    group_keys = ("d", "d_max", "d_numerator", "d_denom", "d_hat", "k")
    second_moments = ("exp_avg_sq",)
    wide_keys = ("s", "p0")  # `s` moves by only 5e-4 a step, and `p0` is a copy of the weights.

    @classmethod
    def choices(cls, group: Group) -> dict[str, Any]:
        chosen = super().choices({**group, "decoupled_weight_decay": group["decouple"]})
        return {
            **chosen,
            "has_momentum": as_bool(group["betas"][0] > 0),
            "has_beta3": group["beta3"] is not None,
        }

    @property
    def state_keys(self) -> tuple[str, ...]:
        return ("s", "p0", "exp_avg_sq", "exp_avg") if self.has_momentum else ("s", "p0", "exp_avg_sq")

    @property
    def state_shapes(self) -> dict[str, StateShape]:
        return {} if self.slice_p == 1 else dict.fromkeys(("s", "p0"), _SampleShape(self.slice_p))

    def initial(self, group: Group) -> dict[str, Any]:
        return {"p0": self.sample}

    def scalars(self, group: Group) -> dict[str, Any]:
        return super().scalars(
            {"top_lr": group["lr"], **group, "beta3": group["beta3"] if self.has_beta3 else 0}
        )

    def sample(self, values: Tensor) -> Tensor:
        """The elements from which `d` is estimated."""
        return values if self.slice_p == 1 else values.flatten()[:: self.slice_p]

    def update(
        self, param: Tensor, grad: Tensor, s: Tensor, p0: Tensor, exp_avg_sq: Tensor,
        exp_avg: Tensor | None = None,
        *, lr: Tensor, top_lr: Tensor, beta1: Tensor, beta2: Tensor, beta3: Tensor, eps: Tensor,
        weight_decay: Tensor, d0: Tensor, d_coef: Tensor, growth_rate: Tensor,
        d: Tensor, d_max: Tensor, d_numerator: Tensor, d_denom: Tensor, d_hat: Tensor, k: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        is_active, beta3 = lr > 0, beta3 if self.has_beta3 else beta2.sqrt()
        rate = d * torch.where(is_active, lr, top_lr)
        if self.use_bias_correction:
            rate = rate * bias_correction(beta2, k + 1).sqrt() / bias_correction(beta1, k + 1)
        decayed, grad = self.apply_decay(param, grad, rate, weight_decay)

        gain = d / d0 * (d if self.safeguard_warmup else rate)
        s = torch.where(is_active, beta3 * s + gain * self.sample(grad), s)
        agreement = d / d0 * rate * (self.sample(grad) * (p0 - self.sample(param))).sum()
        numerator = beta3 * d_numerator + self.total(torch.where(is_active, agreement, 0.0))
        denominator = self.total(torch.where(is_active, s.abs().sum().double(), 0.0))
        estimate = d_coef * numerator / denominator
        largest = python_max(d_max, estimate)
        new_d = torch.minimum(largest, torch.where(d == d0, python_max(d, estimate), d) * growth_rate)

        exp_avg_sq = torch.where(is_active, mean_square(exp_avg_sq, d * grad, beta2), exp_avg_sq)
        if exp_avg is None:
            moments = [exp_avg_sq]
            direction = torch.where(is_active, new_d * grad, 0.0)
        else:
            direction = torch.where(is_active, beta1 * exp_avg + d * (1 - beta1) * grad, exp_avg)
            moments = [exp_avg_sq, direction]
        stepped = self.apply_update(param, decayed, rate * direction / (exp_avg_sq.sqrt() + new_d * eps))

        # Until there has been a gradient at some learning rate, there is no estimate and no step.
        old = param, d, d_max, d_numerator, d_denom, d_hat, k
        new = stepped, new_d, largest, numerator, denominator, estimate, k + 1
        param, *shared = (torch.where(denominator == 0, *pair) for pair in zip(old, new, strict=True))
        return param, s, p0, *moments, *shared
