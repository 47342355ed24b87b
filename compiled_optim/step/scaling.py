"""Loss scaling and clipping. One read of the gradients gives two more scalars for the kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir import layout
from compiled_optim.state.scalars import as_scalars
from compiled_optim.state.shards import global_norm
from compiled_optim.storage.formats import widened
from compiled_optim.targets.base import Target

# From this rank's gradients, the order and the inverse loss scale, to the norm of the unscaled gradients.
LocalNorm = Callable[[list[Tensor], float, Tensor | None], Tensor]


@dataclass
class GradScaling:
    # Multiplies each gradient as it is read.
    grad_factor: Tensor | None = None
    # 1.0 if the step must change nothing, else 0.0.
    skip: Tensor | None = None

    @property
    def scalars(self) -> dict[str, Tensor]:
        scalars = {"grad_factor": self.grad_factor, "skip": self.skip}
        return {name: value for name, value in scalars.items() if value is not None}


@dataclass
class ScalingRequest:
    """What clipping and a scaler ask of one step."""

    max_norm: float | None = None
    # Receives the norm, if there is a `max_norm`.
    norm_buffer: Tensor | None = None
    inverse_scale: Tensor | None = None
    # An overflow that was found earlier, by `unscale_`.
    overflowed: Tensor | None = None

    def resolve(self, grads: list[Tensor], local_norm: LocalNorm) -> GradScaling:
        if self.max_norm is None and self.inverse_scale is None:
            return GradScaling(None, self.overflowed)
        order = math.inf if self.max_norm is None else 2
        norm = torch.zeros((), device="cpu")
        if grads:
            norm = global_norm(grads, lambda own: local_norm(own, order, self.inverse_scale), order)
        if self.max_norm is not None:
            self.norm_buffer.copy_(norm)  # type: ignore[union-attr]
        return GradScaling(*_factor_and_skip(norm, self.max_norm, self.inverse_scale, self.overflowed))

    def resolve_on(self, target: Target, grads: list[Tensor]) -> GradScaling | None:
        """`resolve` inside the target's own kernels for the norm, or None if they cannot do it."""
        asked = {name: getattr(self, name) for name in ("max_norm", "inverse_scale", "overflowed")}
        given = as_scalars({name: value for name, value in asked.items() if value is not None})
        scaling, outputs = GradScaling(self.inverse_scale, self.overflowed), list[Any]()
        if self.max_norm is not None:
            scaling.grad_factor = torch.empty((), dtype=torch.float64, device=grads[0].device)
            outputs += self.norm_buffer, scaling.grad_factor
        if self.inverse_scale is not None:
            scaling.skip = torch.empty((), dtype=torch.float32, device=grads[0].device)
            outputs.append(scaling.skip)
        done = outputs and target.norm_into(grads, _FromNorm(tuple(given)), list(given.values()), outputs)
        return scaling if done else None


@dataclass(frozen=True)
class _FromNorm:
    """From the scaled norm: the true norm and the factor if clipping, and the skip if unscaling."""

    names: tuple[str, ...]

    def __call__(self, norm: Tensor, *scalars: Tensor) -> tuple[Any, ...]:
        given = dict(zip(self.names, scalars, strict=True))
        norm = unscaled(norm, given.get("inverse_scale"))
        factor, skip = _factor_and_skip(norm, **given)
        return (norm, factor) * ("max_norm" in given) + (skip,) * ("inverse_scale" in given)


def _factor_and_skip(
    norm: Tensor, max_norm: Any = None, inverse_scale: Tensor | None = None, overflowed: Tensor | None = None
) -> tuple[Tensor | None, Tensor | None]:
    factor, skip = inverse_scale, overflowed
    if max_norm is not None:
        # As in torch.nn.utils.clip_grad_norm_.
        clip = ((norm + 1e-6).reciprocal() * max_norm).clamp(max=1.0)
        factor = clip if factor is None else clip * factor
    if inverse_scale is not None:
        found = ~(norm < math.inf)
        skip = (found if skip is None else found | (skip != 0)).float()
    return factor, skip


def norm_buffer(optimizer: Any) -> Tensor:
    """`optimizer.grad_norm`: one tensor, on the parameters' device, that every step overwrites."""
    first = next((param for group in optimizer.param_groups for param in group["params"]), torch.empty(0))
    dtype = torch.float64 if layout.real_dtype(first) == torch.float64 else torch.float32
    buffer = getattr(optimizer, "grad_norm", None)
    if not isinstance(buffer, Tensor) or (buffer.device, buffer.dtype) != (first.device, dtype):
        buffer = optimizer.grad_norm = torch.zeros((), dtype=dtype, device=first.device)
    return buffer


def emit_norm(grads: list[Tensor], order: float, inverse_scale: Tensor | None) -> Tensor:
    """A `LocalNorm` for a graph, in which unscaling each element first is free. It is always the L2 norm."""
    sums = []
    for grad in grads:
        values = unscaled(widened(layout.real_values(grad)), inverse_scale)
        sums.append((values * values).sum().to(grads[0].device))
    return torch.stack(sums).sum().sqrt()


def unscaled(values: Tensor, inverse_scale: Tensor | None) -> Tensor:
    return values if inverse_scale is None else values * inverse_scale.to(values.device)
