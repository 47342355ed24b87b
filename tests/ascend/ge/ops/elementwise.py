"""Element-wise ops, which broadcast but never promote."""

import torch

from tests.ascend.ge.graph import GraphError, torch_dtype
from tests.ascend.ge.ops.dtypes import BOOLS, FLOATS, INTEGERS, NUMBERS, shared_dtype, widen
from tests.ascend.ge.ops.registry import op


def natural_base_only(function):
    def formula(x, *, base=-1.0, scale=1.0, shift=0.0):
        if base != -1.0:
            raise GraphError("only base e is modelled")
        return function(x if (scale, shift) == (1.0, 0.0) else x * scale + shift)

    return formula


def in_fp32(x):
    """A2 and A3 take int32 through fp32 in a division, and in a select that is fused with its neighbours."""
    return x.float().double().clamp(max=2**31 - 1).int() if x.dtype == torch.int32 else x


FORMULAS = {
    "Abs": (NUMBERS, torch.abs),
    "Neg": (NUMBERS, torch.neg),
    "Sign": (NUMBERS, torch.sign),
    "Floor": (NUMBERS, torch.floor),
    "Ceil": (NUMBERS, torch.ceil),
    "Round": (NUMBERS, torch.round),
    "Relu": (NUMBERS, torch.relu),
    "Sqrt": (FLOATS, torch.sqrt),
    "Rsqrt": (FLOATS, torch.rsqrt),
    "Reciprocal": (FLOATS, torch.reciprocal),
    "Exp": (FLOATS, natural_base_only(torch.exp)),
    "Log": (FLOATS, natural_base_only(torch.log)),
    "Expm1": (FLOATS, torch.expm1),
    "Log1p": (FLOATS, torch.log1p),
    "Tanh": (FLOATS, torch.tanh),
    "Sin": (FLOATS, torch.sin),
    "Cos": (FLOATS, torch.cos),
    "Erf": (FLOATS, torch.erf),
    "Sigmoid": (FLOATS, torch.sigmoid),
    "LogSigmoid": (FLOATS, torch.nn.functional.logsigmoid),
    "Mish": (FLOATS, torch.nn.functional.mish),
    "HardSwish": (FLOATS, torch.nn.functional.hardswish),
    "Swish": (FLOATS, lambda x, *, scale: x * (x * scale).sigmoid()),
    "TanhGrad": (FLOATS, lambda y, dy, *, complex_conj: dy * (1 - y * y)),
    # CANN's is always the approximation: activation/gelu/README.md in ops-nn.
    "Gelu": (FLOATS, lambda x: torch.nn.functional.gelu(x, approximate="tanh")),
    "GeluGrad": (FLOATS, lambda dy, x, y: torch.ops.aten.gelu_backward(dy, x, approximate="tanh")),
    "Add": (NUMBERS | BOOLS, torch.add),
    "Mod": (NUMBERS, torch.fmod),
    "Sub": (NUMBERS, torch.sub),
    "Mul": (NUMBERS | BOOLS, torch.mul),
    "Muls": (NUMBERS, lambda x, *, value: x * value),
    "RealDiv": (FLOATS, torch.div),
    "FloorDiv": (NUMBERS, lambda x1, x2: torch.floor_divide(in_fp32(x1), in_fp32(x2))),
    "TruncateDiv": (NUMBERS, lambda x1, x2: torch.div(x1, x2, rounding_mode="trunc")),
    "FloorMod": (NUMBERS, torch.remainder),
    "Pow": (NUMBERS, torch.pow),
    "Maximum": (NUMBERS, torch.maximum),
    "Minimum": (NUMBERS, torch.minimum),
    "ClipByValueV2": (NUMBERS, lambda x, low, high: torch.minimum(torch.maximum(x, low), high)),
    "Axpy": (NUMBERS, lambda x1, x2, *, alpha: x1 + x2 * alpha),
    "AxpyV2": (NUMBERS, lambda x1, x2, alpha: x1 + x2 * alpha),
    "Sxpy": (NUMBERS, lambda x1, x2, alpha: x1 - x2 * alpha),
    "Lerp": (FLOATS, lambda start, end, weight: start + weight * (end - start)),
    "Addcmul": (NUMBERS, lambda x, x1, x2, value: x + x1 * x2 * value),
    "Addcdiv": (FLOATS, lambda x, x1, x2, value: x + x1 / x2 * value),
    "ReluGrad": (NUMBERS, lambda grad, features: torch.where(features > 0, grad, 0)),
    "ThresholdGradV2D": (
        NUMBERS,
        lambda grad, features, *, threshold: torch.where(features > threshold, grad, 0),
    ),
    "Equal": (NUMBERS | BOOLS, torch.eq),
    "NotEqual": (NUMBERS | BOOLS, torch.ne),
    "Less": (NUMBERS, torch.lt),
    "LessEqual": (NUMBERS, torch.le),
    "Greater": (NUMBERS, torch.gt),
    "GreaterEqual": (NUMBERS, torch.ge),
    "IsInf": (FLOATS, torch.isinf),
    "LogicalAnd": (BOOLS, torch.logical_and),
    "LogicalOr": (BOOLS, torch.logical_or),
    "LogicalNot": (BOOLS, torch.logical_not),
    "BitwiseAnd": (INTEGERS, torch.bitwise_and),
    "BitwiseOr": (INTEGERS, torch.bitwise_or),
    "Invert": (INTEGERS, torch.bitwise_not),
}


def on_one_dtype(accepted, formula):
    def compute(*operands, **attrs):
        dtype = shared_dtype(operands, accepted)
        result = formula(*map(widen, operands), **attrs)
        return result if result.dtype == torch.bool else result.to(dtype)

    return compute


for op_type, (accepted, formula) in FORMULAS.items():
    op(op_type)(on_one_dtype(accepted, formula))


@op("SelectV2")
def select(condition, then, otherwise):
    shared_dtype([condition], BOOLS)
    shared_dtype([then, otherwise])
    return in_fp32(torch.where(condition, then, otherwise))


@op("MaskedFill")
def masked_fill(x, mask, value):
    return select(mask, value, x)


@op("Cast")
def cast(x, *, dst_type):
    return x.to(torch_dtype(dst_type))


@op("Bitcast")
def bitcast(x, *, type, keep_dim=False):
    dtype = torch_dtype(type)
    if dtype.itemsize != x.dtype.itemsize:
        raise GraphError("only equal widths are modelled, since GE and torch shape the others differently")
    return x.view(dtype)
