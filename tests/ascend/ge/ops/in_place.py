"""Ops that overwrite their inputs. Paths are in CANN's ops-nn repository.

The formulas keep the kernels' order of operations and must never be derived from the library's own
rules, which they exist to check.
"""

import torch

from tests.ascend.ge.graph import GraphError
from tests.ascend.ge.ops.dtypes import KERNEL_FLOATS, shared_dtype
from tests.ascend.ge.ops.registry import op


@op("Assign")
def assign(ref, value, *, validate_shape=True, use_locking=False):
    shared_dtype([ref, value])
    if ref.shape != value.shape:
        raise GraphError("mismatched shapes")
    return ref.copy_(value)


def load_as_fp32(tensors, scalars):
    """Refuse what the tiling step refuses.

    optim/apply_adam_w/op_host/arch35/apply_adam_w_tiling.cpp
    optim/apply_momentum/op_host/arch35/apply_momentum_tiling.cpp
    """
    shared_dtype([*tensors, *scalars], KERNEL_FLOATS)
    if len({tensor.shape for tensor in tensors}) > 1:
        raise GraphError("mismatched shapes")
    if any(scalar.numel() != 1 for scalar in scalars):
        raise GraphError("each scalar must be a one-element tensor")
    return [tensor.float() for tensor in tensors], [scalar.float().reshape(()) for scalar in scalars]


@op("ApplyAdamW")
def apply_adam_w(
    var, m, v, beta1_power, beta2_power, lr, weight_decay, beta1, beta2, epsilon, grad, max_grad_norm=None,
    *, amsgrad=False, maximize=False,
):  # fmt: skip
    """optim/apply_adam_w/op_kernel/arch35/apply_adam_w_dag.h and op_graph/apply_adam_w_proto.h"""
    if amsgrad and max_grad_norm is None:
        raise GraphError("amsgrad needs max_grad_norm")
    (old_var, old_m, old_v, g, *v_max), (power1, power2, lr, decay, beta1, beta2, epsilon) = load_as_fp32(
        [var, m, v, grad] + ([] if max_grad_norm is None else [max_grad_norm]),
        [beta1_power, beta2_power, lr, weight_decay, beta1, beta2, epsilon],
    )
    g = -g if maximize else g
    new_m = old_m * beta1 - (beta1 - 1) * g
    new_v = old_v * beta2 - (beta2 - 1) * g * g
    # The op has no output for the maximum, so it is used and then lost.
    second_moment = torch.maximum(*v_max, new_v) if amsgrad else new_v
    # The powers arrive one step behind, and the op advances them.
    denominator = torch.sqrt(-second_moment / (power2 * beta2 - 1)) + epsilon
    step_size = lr / (power1 * beta1 - 1)
    new_var = old_var * (1 - decay * lr) + step_size * new_m / denominator
    return var.copy_(new_var), m.copy_(new_m), v.copy_(new_v)


@op("ApplyMomentumD")
def apply_momentum_d(var, accum, lr, grad, momentum, *, use_nesterov=False, use_locking=False):
    """optim/apply_momentum/op_kernel/arch35/apply_momentum_dag.h"""
    (old_var, old_accum, g), (lr, momentum) = load_as_fp32([var, accum, grad], [lr, momentum])
    new_accum = old_accum * momentum + g
    step = g * lr + new_accum * momentum * lr if use_nesterov else new_accum * lr
    return var.copy_(old_var - step), accum.copy_(new_accum)
