"""Muon (Jordan et al., 2024), as torch.optim defines it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir.ops import portable_lerp
from compiled_optim.rules.adam import AdamRule
from compiled_optim.rules.newton_schulz import orthogonalise
from compiled_optim.rules.ns_coefficients import for_each_round
from compiled_optim.rules.rule import Group, Rule
from compiled_optim.rules.terms import DecoupledDecayRule, decayed_weight

_ADJUSTMENTS = (None, "original", "match_rms_adamw", "spectral_unclamped")


class MuonRule(DecoupledDecayRule):
    nesterov: bool
    # a, b and c of the first round, then those of the second, and so on.
    rounds: tuple[float, ...]
    eps: float
    adjust_lr_fn: str | None
    # True flattens all dimensions after the first. False treats leading dimensions as a stack of matrices.
    # None flattens only weights of 4 or more dimensions.
    flatten: bool | None = None
    # Blocks of rows that count as separate matrices: how many equal ones, or each one's size.
    split: int | tuple[int, ...] | None = None

    counts_steps = False

    @classmethod
    def choices(cls, group: Group) -> dict[str, Any]:
        split = group.get("split")
        require_adjustment(group["adjust_lr_fn"])
        return {
            **super().choices(group),
            "rounds": for_each_round(group["ns_coefficients"], group["ns_steps"]),
            "split": split if split is None or isinstance(split, int) else tuple(split),
        }

    @classmethod
    def for_group(cls, group: Group) -> Rule:
        if group.get("algorithm") == "adamw":
            return AdamRule.for_group({**group, "decoupled_weight_decay": True})
        return cls(**cls.choices(group))

    @property
    def state_keys(self) -> tuple[str, ...]:
        return ("momentum_buffer",)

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
        buffer, update = self.with_momentum(buffer, grad, momentum)
        blocks = [self.orthogonal(block, self.gain(block)) for block in self.blocks(update)]
        change = lr * self.joined(blocks, param)
        return self.apply_update(param, decayed_weight(param, lr, weight_decay), change), buffer

    def with_momentum(self, buffer: Tensor, grad: Tensor, momentum: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the new momentum buffer, and the update to orthogonalise."""
        buffer = portable_lerp(buffer, grad, 1 - momentum)
        return buffer, portable_lerp(grad, buffer, momentum) if self.nesterov else buffer

    def orthogonal(self, block: Tensor, gain: float) -> Tensor:
        return orthogonalise(block, list(self.rounds), self.eps, gain)

    def gain(self, block: Tensor) -> float:
        """The factor by which `adjust_lr_fn` scales the step of a matrix of this shape."""
        rows, columns = block.shape[-2:]
        if self.adjust_lr_fn == "match_rms_adamw":
            return 0.2 * math.sqrt(max(rows, columns))
        ratio = rows / max(columns, 1)
        return math.sqrt(ratio if self.adjust_lr_fn == "spectral_unclamped" else max(1, ratio))

    def blocks(self, values: Tensor) -> list[Tensor]:
        """Split a tensor into the stacks of matrices that are orthogonalised separately."""
        matrices = values.flatten(1) if is_flattened(self.flatten, values.dim()) else values
        if self.split is None:
            return [matrices]
        if not split_fits(self.split, matrices.shape[-2]):
            raise ValueError(f"split={self.split} does not fit the {matrices.shape[-2]} rows of a matrix")
        if isinstance(self.split, int):
            *stack, rows, columns = matrices.shape
            return [matrices.reshape(*stack, self.split, rows // self.split, columns)]
        return list(matrices.split(list(self.split), -2))

    @staticmethod
    def joined(blocks: list[Tensor], like: Tensor) -> Tensor:
        """The inverse of `blocks`."""
        return (torch.cat(blocks, -2) if len(blocks) > 1 else blocks[0]).reshape(like.shape)


def require_adjustment(name: Any) -> None:
    if name not in _ADJUSTMENTS:
        raise ValueError(f"Adjust learning rate function {name} is not supported")


def split_fits(split: int | Sequence[int], rows: int) -> bool:
    return split > 0 and rows % split == 0 if isinstance(split, int) else sum(split) == rows


def is_flattened(flatten: bool | None, dims: int) -> bool:
    return dims > 3 if flatten is None else flatten
