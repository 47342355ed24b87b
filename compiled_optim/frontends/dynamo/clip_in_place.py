"""`max_grad_norm` and `skip_nonfinite` for an optimizer whose step is not ours, and so takes no scalars."""

import math
from collections.abc import Callable
from typing import Any

import torch

from compiled_optim.state.shards import global_norm, is_sharded, local
from compiled_optim.step.scaling import norm_buffer, skip_counter


class _Skipped(Exception):
    """Leaves the step from inside its closure, with the loss."""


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


@torch.no_grad()
def _clip(optimizer: torch.optim.Optimizer, max_norm: float | None, skips: bool) -> bool:
    """False if the step is to be skipped."""
    params = [
        param for group in optimizer.param_groups for param in group["params"] if param.grad is not None
    ]
    grads = [param.grad for param in params]
    total = global_norm(grads, torch.nn.utils.get_total_norm, 2)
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
    plain = [param for param in params if not is_sharded(param.grad)]
    torch.nn.utils.clip_grads_with_norm_(plain, max_norm, total)
    # Shard by shard, since older releases lose an in-place write to a Partial DTensor.
    for shard in map(local, filter(is_sharded, grads)):
        shard.mul_((max_norm / (total + 1e-6)).clamp(max=1.0).to(shard.device))
    return True
