"""`max_grad_norm` and `skip_nonfinite` for an optimizer whose step is not ours, and so takes no scalars."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.dynamo import untraced
from compiled_optim.frontends import peers
from compiled_optim.state.groups import params_of
from compiled_optim.state.shards import local
from compiled_optim.state.spread import Spread, norm_over, spread_over_meshes
from compiled_optim.step.scaling import norm_buffer, skip_counter

_NARROW = (torch.float16, torch.bfloat16)


class _Skipped(Exception):
    """Raised inside a closure to abandon the step. Its argument is the loss."""


def clipping_first(step: Callable[..., Any], max_norm: float | None, skips: bool) -> Callable[..., Any]:
    if max_norm is None and not skips:
        return step

    def clipped_step(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        closure = args[0] if args and callable(args[0]) else kwargs.get("closure")

        def then_clip() -> Any:
            loss = closure() if closure else None
            if not _clip(optimizer, max_norm, skips):
                raise _Skipped(loss)
            return loss

        if closure is None:
            return step(optimizer, *args, **kwargs) if _clip(optimizer, max_norm, skips) else None
        try:
            if "closure" in kwargs:
                return step(optimizer, *args, **{**kwargs, "closure": then_clip})
            return step(optimizer, then_clip, *args[1:], **kwargs)
        except _Skipped as skipped:
            return skipped.args[0]

    return clipped_step


def _clip(optimizer: torch.optim.Optimizer, max_norm: float | None, skips: bool) -> bool:
    """Clip the gradients in place. Returns False if the step must be skipped."""
    if not torch.compiler.is_dynamo_compiling():
        return _clip_over(peers.spread_for_clipping(optimizer), optimizer, max_norm, skips)
    if peers.needs_python(optimizer, True, False):
        return _clip_outside_dynamo(optimizer, max_norm, skips)
    params = params_of(optimizer)
    return _clip_over(spread_over_meshes(params, lambda param: param.grad), optimizer, max_norm, skips)


@untraced("the norm spans ranks that a graph does not know of")
def _clip_outside_dynamo(optimizer: torch.optim.Optimizer, max_norm: float | None, skips: bool) -> bool:
    return _clip(optimizer, max_norm, skips)


def _total_norm(grads: list[Tensor]) -> Tensor:
    """torch's total norm, but computed in at least fp32: an fp16 norm overflows at 65,504."""
    narrow = [grad for grad in grads if grad.dtype in _NARROW]
    if not narrow:
        return torch.nn.utils.get_total_norm(grads)
    norms = [torch.linalg.vector_norm(grad, dtype=torch.float32) for grad in narrow]
    return torch.nn.utils.get_total_norm([*norms, *[grad for grad in grads if grad.dtype not in _NARROW]])


@torch.no_grad()
def _clip_over(
    spread: Spread | None, optimizer: torch.optim.Optimizer, max_norm: float | None, skips: bool
) -> bool:
    grads = [p.grad for p in params_of(optimizer) if p.grad is not None]
    total = norm_over(spread, grads, _total_norm, 2)
    # A scaler leaves the unscaling to a fused optimizer.
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        total = total / scale
    if max_norm is not None:
        norm_buffer(optimizer).copy_(total)
    if skips and not total.isfinite():
        skip_counter(optimizer).add_(1)
        return False
    if max_norm is None or max_norm == math.inf:
        return True
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    # Shard by shard, since torch 2.7 loses an in-place write to a Partial DTensor.
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for shard in map(local, grads):
        alike.setdefault((shard.device, shard.dtype), []).append(shard)
    for (device, dtype), shards in alike.items():
        if dtype == torch.float16:  # torch would round the factor to fp16, where it can be 0.
            for shard in shards:
                shard.copy_(shard.float() * factor.to(device))
        else:
            torch._foreach_mul_(shards, factor.to(device))
    return True
