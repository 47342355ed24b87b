"""Reductions and ops on matrices."""

import math

import torch

from tests.ascend.ge.graph import GraphError, torch_dtype
from tests.ascend.ge.ops.dtypes import BOOLS, FLOATS, KERNEL_FLOATS, NUMBERS, shared_dtype, widen
from tests.ascend.ge.ops.registry import op

# torchair encodes an infinite norm order as the limit of int32.
INFINITE_ORDER = 2**31 - 1


def reduction(accepted, function):
    def compute(x, axes, *, keep_dims=False, noop_with_empty_axes=True):
        dtype = shared_dtype([x], accepted)
        if not axes and noop_with_empty_axes:
            return x
        return function(widen(x), dim=axes or list(range(x.ndim)), keepdim=keep_dims).to(dtype)

    return compute


op("ReduceSum", index_operands=[1])(reduction(NUMBERS, torch.sum))
op("ReduceMax", index_operands=[1])(reduction(NUMBERS, torch.amax))
op("ReduceAny", index_operands=[1])(reduction(BOOLS, torch.any))
op("ReduceAll", index_operands=[1])(reduction(BOOLS, torch.all))
reduce_mean = op("ReduceMean", index_operands=[1])(reduction(FLOATS, torch.mean))


@op("ReduceMeanWithCast", index_operands=[1])
def reduce_mean_with_cast(x, axes, *, dtype, **attrs):
    return reduce_mean(x.to(torch_dtype(dtype)), axes, **attrs)


@op("Cumsum", index_operands=[1])
def cumsum(x, axis, *, exclusive=False, reverse=False):
    if exclusive or reverse:
        raise GraphError("only the plain sum is modelled")
    return widen(x).cumsum(*axis).to(x.dtype)


@op("ArgMaxWithValue")
def arg_max_with_value(x, *, dimension, keep_dims=False):
    values, indices = x.max(dimension, keep_dims)
    return indices.int(), values


@op("LpNormV2")
def lp_norm(x, *, p=2.0, axes=(), keepdim=False, epsilon=1e-12):
    dtype = shared_dtype([x], KERNEL_FLOATS)
    order = math.copysign(math.inf, p) if abs(p) >= INFINITE_ORDER else p
    return torch.linalg.vector_norm(widen(x), order, axes or None, keepdim).clamp_min(epsilon).to(dtype)


@op("Tril")
def lower_triangle(x, *, diagonal=0):
    return x.tril(diagonal)


@op("MatMul")
@op("MatMulV2")
def matmul(x1, x2, bias=None, offset_w=None, *, transpose_x1=False, transpose_x2=False, offset_x=0):
    dtype = shared_dtype([x1, x2], FLOATS)
    product = widen(x1.mT if transpose_x1 else x1) @ widen(x2.mT if transpose_x2 else x2)
    return (product if bias is None else product + bias).to(dtype)


@op("BatchMatMul")
def batch_matmul(x1, x2, *, adj_x1=False, adj_x2=False):
    return matmul(x1, x2, transpose_x1=adj_x1, transpose_x2=adj_x2)
