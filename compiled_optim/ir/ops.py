"""The element-wise ops that we understand, each in terms of a few primitives.

A formula's arguments are tensors of one dtype (masks aside). Its parameters are named as torch
names them, so a call that does not fit the signature is a spelling that we leave alone.
"""

from collections.abc import Callable

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def lerp(input: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """`torch.lerp` spelled out: it starts from the nearer end, so weights of 0 and 1 are exact."""
    one = torch.scalar_tensor(1.0, dtype=weight.dtype)
    near_start = weight.abs() < torch.scalar_tensor(0.5, dtype=weight.dtype)
    return torch.where(near_start, input, end) + (end - input) * torch.where(near_start, weight, weight - one)


def portable_lerp(input: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """One op when eager, and spelled out for a compiler: torchair cannot lower a tensor weight."""
    return (lerp if torch.compiler.is_compiling() else torch.lerp)(input, end, weight.to(input.dtype))


def keep_rounding(value: Tensor) -> Tensor:
    """A 16-bit value, unchanged. Older releases of Inductor skip the cast to it unless its bits are used."""
    return (~~value.view(torch.int16)).view(value.dtype)


def _scaled(tensor: Tensor, factor: Tensor | None) -> Tensor:
    return tensor if factor is None else factor * tensor


def _clamp(input: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    raised = input if min is None else torch.maximum(input, min)
    return raised if max is None else torch.minimum(raised, max)


def _unary(op: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda input: op(input)


def _binary(op: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda input, other: op(input, other)


UNARY = ("neg", "abs", "sign", "floor", "sqrt", "rsqrt", "reciprocal", "exp", "expm1", "log", "log1p", "tanh")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
LOGICAL = ("logical_and", "logical_or")

FORMULAS: dict[str, Callable[..., Tensor]] = {
    **{name: _unary(getattr(torch, name)) for name in (*UNARY, "logical_not")},
    **{name: _binary(getattr(torch, name)) for name in ("mul", "div", "maximum", "minimum")},
    **{name: _binary(getattr(torch, name)) for name in (*COMPARISONS, *LOGICAL)},
    "add": lambda input, other, *, alpha=None: input + _scaled(other, alpha),
    "sub": lambda input, other, *, alpha=None: input - _scaled(other, alpha),
    "rsub": lambda input, other, *, alpha=None: other - _scaled(input, alpha),
    "addcmul": lambda input, tensor1, tensor2, *, value=None: input + _scaled(tensor1, value) * tensor2,
    "addcdiv": lambda input, tensor1, tensor2, *, value=None: input + _scaled(tensor1, value) / tensor2,
    "fma": lambda a, b, c: c + a * b,
    "lerp": lerp,
    "square": lambda input: input * input,
    "pow": lambda input, exponent: torch.pow(input, exponent),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "isnan": lambda input: input != input,
    "where": lambda condition, input, other: torch.where(condition, input, other),
    "masked_fill": lambda input, mask, value: torch.where(mask, value, input),
    "copy": lambda input, src: src,
    "zero": lambda input: torch.scalar_tensor(0.0, dtype=input.dtype),
    # Stands for every op that only changes a dtype, a Python type or where a value is kept.
    "cast": lambda input: input,
}

# torch special-cases these exponents too, and sqrt differs from pow at -inf.
POWERS: dict[float, str] = {2: "square", 1: "cast", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}
