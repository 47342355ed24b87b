"""Functional ops that each lower to one CANN op. Their Python bodies say what that op must compute."""

import torch
from torch import Tensor


@torch.library.custom_op("compiled_optim::apply_adam_w", mutates_args=())
def apply_adam_w(
    param: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    grad: Tensor,
    lr: Tensor,
    decay: Tensor,
    beta1: Tensor,
    beta2: Tensor,
    eps: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """ApplyAdamW with both beta powers at 0: bias correction is already part of `lr` and `eps`."""
    exp_avg = beta1 * exp_avg + (1 - beta1) * grad
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad * grad
    return param * (1 - lr * decay) - lr * exp_avg / (exp_avg_sq.sqrt() + eps), exp_avg, exp_avg_sq


@torch.library.custom_op("compiled_optim::apply_momentum", mutates_args=())
def apply_momentum(
    param: Tensor, buffer: Tensor, grad: Tensor, lr: Tensor, momentum: Tensor, nesterov: bool
) -> tuple[Tensor, Tensor]:
    """ApplyMomentumD."""
    buffer = momentum * buffer + grad
    return param - lr * (grad + momentum * buffer if nesterov else buffer), buffer


@torch.library.custom_op("compiled_optim::reduce_max", mutates_args=())
def reduce_max(tensor: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """ReduceMax, over at least one dimension."""
    return tensor.amax(dims, keepdim).contiguous()


@torch.library.custom_op("compiled_optim::copy_after", mutates_args=())
def copy_after(tensor: Tensor, earlier: list[Tensor]) -> Tensor:
    """A copy that no pass removes, made only once all of `earlier` have been computed."""
    return tensor.clone()


apply_adam_w.register_fake(lambda *inputs: tuple(map(torch.empty_like, inputs[:3])))
apply_momentum.register_fake(lambda *inputs: tuple(map(torch.empty_like, inputs[:2])))
reduce_max.register_fake(lambda tensor, dims, keepdim: tensor.amax(dims, keepdim).contiguous())
copy_after.register_fake(lambda tensor, earlier: torch.empty_like(tensor))

APPLY_ADAM_W = torch.ops.compiled_optim.apply_adam_w.default
APPLY_MOMENTUM = torch.ops.compiled_optim.apply_momentum.default
REDUCE_MAX = torch.ops.compiled_optim.reduce_max.default
COPY_AFTER = torch.ops.compiled_optim.copy_after.default
# How many of each op's first operands it overwrites with its results on the device.
OVERWRITES = {APPLY_ADAM_W: 3, APPLY_MOMENTUM: 2}
