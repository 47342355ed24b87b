"""Loss scaling and clipping. One read of the gradients gives two more scalars for the kernel."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir import layout
from compiled_optim.state.groups import first_param
from compiled_optim.state.scalars import as_scalars
from compiled_optim.state.spread import Spread, norm_over
from compiled_optim.step.norm import GradNorm
from compiled_optim.storage.formats import widened
from compiled_optim.targets.base import Target

# Takes this rank's gradients, the order and the inverse loss scale. Returns the unscaled norm.
LocalNorm = Callable[[list[Tensor], float, Tensor | None], Tensor]


@dataclass
class GradScaling:
    # Multiplies each gradient as it is read.
    grad_factor: Tensor | None = None
    # 1.0 if the step must change nothing, else 0.0.
    skip: Tensor | None = None

    @property
    def scalars(self) -> dict[str, Tensor]:
        scalars = {} if self.grad_factor is None else {"grad_factor": self.grad_factor}
        return scalars if self.skip is None else {**scalars, "skip": self.skip}


@dataclass
class ScalingRequest:
    """What clipping and a scaler ask of one step."""

    max_norm: float | None = None
    # Receives the norm, if there is a `max_norm`.
    norm_buffer: Tensor | None = None
    inverse_scale: Tensor | None = None
    # An overflow that was found earlier, by `unscale_`.
    overflowed: Tensor | None = None
    # Counts the skips. With it, a gradient that is not finite skips the step even without a scaler.
    skipped_steps: Tensor | None = None
    # Set if other ranks hold some of the gradients.
    spread: Spread | None = None

    @property
    def checks(self) -> bool:
        return self.inverse_scale is not None or self.skipped_steps is not None

    @property
    def clip_at(self) -> float | None:
        """The norm to clip to.

        None for an infinite limit, whose factor would be NaN after one inf gradient.
        """
        return None if self.max_norm is None or self.max_norm == math.inf else self.max_norm

    def resolve(self, grads: list[Tensor], local_norm: LocalNorm) -> GradScaling:
        if self.max_norm is None and not self.checks:
            return GradScaling(None, self.overflowed)
        order = math.inf if self.max_norm is None else 2
        norm = norm_over(
            self.spread, grads, lambda parts: local_norm(parts, order, self.inverse_scale), order
        )
        if self.max_norm is not None:
            self.norm_buffer.copy_(norm)  # type: ignore[union-attr]
        found = _factor_and_skip(norm, self.checks, self.clip_at, self.inverse_scale, self.overflowed)
        return self._counted(GradScaling(*found))

    def resolve_on(self, target: Target, grads: list[Tensor], norm: GradNorm) -> GradScaling | None:
        """As `resolve`, but inside the norm's kernel. None if no kernel can do that."""
        if self.spread is not None:
            return None
        asked = {name: getattr(self, name) for name in ("clip_at", "inverse_scale", "overflowed")}
        given = as_scalars({name: value for name, value in asked.items() if value is not None})
        scaling = GradScaling(self.inverse_scale, self.overflowed)
        outputs: list[Any] = [] if self.max_norm is None else [self.norm_buffer]
        if self.clip_at is not None:
            scaling.grad_factor = norm.number("grad_factor", torch.float64, grads[0].device)
            outputs.append(scaling.grad_factor)
        if self.checks:
            scaling.skip = norm.number("skip", torch.float32, grads[0].device)
            outputs.append(scaling.skip)
        finish = _FromNorm(tuple(given), self.max_norm is not None, self.checks)
        done = outputs and norm.store(target, grads, finish, list(given.values()), outputs)
        return self._counted(scaling) if done else None

    def _counted(self, scaling: GradScaling) -> GradScaling:
        if self.skipped_steps is not None:
            self.skipped_steps.add_(scaling.skip.to(self.skipped_steps))  # type: ignore[union-attr]
        return scaling


@dataclass(frozen=True)
class _FromNorm:
    """Turns the scaled norm into (unscaled norm, clip factor, skip flag), without those not asked for."""

    names: tuple[str, ...]
    reports: bool
    checks: bool

    def __call__(self, norm: Tensor, *scalars: Tensor) -> tuple[Any, ...]:
        given = dict(zip(self.names, scalars, strict=True))
        norm = unscaled(norm, given.get("inverse_scale"))
        factor, skip = _factor_and_skip(norm, self.checks, **given)
        return (norm,) * self.reports + (factor,) * ("clip_at" in given) + (skip,) * self.checks


def _factor_and_skip(
    norm: Tensor,
    checks: bool,
    clip_at: Any = None,
    inverse_scale: Tensor | None = None,
    overflowed: Tensor | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    factor, skip = inverse_scale, overflowed
    if clip_at is not None:
        # As in torch.nn.utils.clip_grad_norm_.
        clip = ((norm + 1e-6).reciprocal() * clip_at).clamp(max=1.0)
        factor = clip if factor is None else clip * factor
    if checks:
        found = ~(norm < math.inf)
        skip = (found if skip is None else found | (skip != 0)).float()
    return factor, skip


def checked_max_norm(value: Any) -> float | None:
    """A user's `max_grad_norm`. 0 switches clipping off, as it does in training frameworks' configs."""
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0
    ):
        raise ValueError(f"max_grad_norm must be a positive number, 0 or None, but is {value!r}")
    return float(value) if value else None


def checked_skip(value: Any) -> bool:
    """A user's `skip_nonfinite`. A config's "false" must not count as true."""
    if value not in (None, False, True):
        raise ValueError(f"skip_nonfinite must be one of None, False, True, but is {value!r}")
    return bool(value)


def skip_counter(optimizer: Any) -> Tensor:
    """`optimizer.skipped_steps`: one integer, on the parameters' device."""
    first = first_param(optimizer)
    counter = getattr(optimizer, "skipped_steps", None)
    if not isinstance(counter, Tensor):
        optimizer.skipped_steps = torch.zeros((), dtype=torch.int32, device=first.device)
    elif counter.device != first.device:
        optimizer.skipped_steps = counter.to(first.device)
    return optimizer.skipped_steps


def norm_buffer(optimizer: Any) -> Tensor:
    """`optimizer.grad_norm`: one tensor, on the parameters' device, that every step overwrites."""
    first = first_param(optimizer)
    dtype = torch.float64 if layout.real_dtype(first) == torch.float64 else torch.float32
    buffer = getattr(optimizer, "grad_norm", None)
    if not isinstance(buffer, Tensor) or (buffer.device, buffer.dtype) != (first.device, dtype):
        buffer = optimizer.grad_norm = torch.zeros((), dtype=dtype, device=first.device)
    return buffer


def emit_norm(grads: list[Tensor], order: float, inverse_scale: Tensor | None) -> Tensor:
    """A `LocalNorm` in torch ops, for a graph. It is always the L2 norm, and unscales before it squares."""
    sums = []
    for grad in grads:
        values = unscaled(widened(layout.real_values(grad)), inverse_scale)
        sums.append((values * values).sum().to(grads[0].device))
    return torch.stack(sums).sum().sqrt()


def unscaled(values: Tensor, inverse_scale: Tensor | None) -> Tensor:
    return values if inverse_scale is None else values * inverse_scale.to(values.device)
