"""The element-wise ops that we understand, each in terms of a few primitives.

A formula's arguments are tensors of one dtype (masks aside). Its parameters are named as torch
names them, so a call that does not fit the signature is a spelling that we leave alone.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def lerp(input: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """`torch.lerp` spelled out: it starts from the nearer end, so weights of 0 and 1 are exact."""
    one = torch.scalar_tensor(1.0, dtype=weight.dtype)
    near_start = weight.abs() < torch.scalar_tensor(0.5, dtype=weight.dtype)
    return torch.where(near_start, input, end) + (end - input) * torch.where(near_start, weight, weight - one)


def portable_lerp(input: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """`torch.lerp` when eager, and plain arithmetic when compiling: torchair cannot lower a tensor weight."""
    if end.dtype != input.dtype:  # A 0-d value turns fp64 when it meets a hyperparameter.
        end = end.to(input.dtype)
    return (lerp if torch.compiler.is_compiling() else torch.lerp)(input, end, weight.to(input.dtype))


def keep_rounding(value: Tensor) -> Tensor:
    """Return a 16-bit value unchanged. Inductor before torch 2.12 drops the cast unless its bits are used.

    Inductor in torch 2.7 skips a cast to 16 bits unless the bits are used.
    """
    return (~~value.view(torch.int16)).view(value.dtype)


def _scaled(tensor: Tensor, factor: Tensor | None) -> Tensor:
    return tensor if factor is None else factor * tensor


def _clamp(input: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    raised = input if min is None else torch.maximum(input, min)
    return raised if max is None else torch.minimum(raised, max)


def _constant(value: float, like: Tensor) -> Tensor:
    return torch.scalar_tensor(value, dtype=like.dtype)


def _has_sign_bit(value: Tensor) -> Tensor:
    zero = _constant(0, value)
    return torch.logical_or(value < zero, value.reciprocal() < zero)


def _copysign(input: Tensor, other: Tensor) -> Tensor:
    return torch.where(_has_sign_bit(other), -input.abs(), input.abs())


def _atan2(input: Tensor, other: Tensor) -> Tensor:
    """`atan2` in plain arithmetic, which every target vectorises: a series around 0 or pi/4."""
    zero, half, quarter_turn = (_constant(value, input) for value in (0, 0.5, math.pi / 2))
    low, high = torch.minimum(input.abs(), other.abs()), torch.maximum(input.abs(), other.abs())
    is_far = torch.logical_or(
        low > high * _constant(math.tan(math.pi / 8), input), low == _constant(math.inf, input)
    )
    tangent = torch.where(is_far, (low - high) * half, low) / torch.where(
        is_far, low * half + high * half, high
    )
    tangent = torch.where(low == high, zero, tangent)
    square, series = tangent * tangent, zero
    for term in reversed(range(20 if input.dtype == torch.float64 else 9)):
        series = _constant(1 / (2 * term + 1), input) - square * series
    angle = tangent * series + torch.where(is_far, quarter_turn * half, zero)
    angle = torch.where(input.abs() > other.abs(), quarter_turn - angle, angle)
    return _copysign(torch.where(_has_sign_bit(other), quarter_turn + quarter_turn - angle, angle), input)


def _nan_to_num(input: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    """The caller must fill in the defaults, since they depend on the dtype before widening."""
    finite = torch.where(input == _constant(-math.inf, input), neginf, input)
    return torch.where(input != input, nan, torch.where(input == _constant(math.inf, input), posinf, finite))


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
    "remainder": _binary(torch.remainder),
    "relu": lambda input: _clamp(input, min=_constant(0, input)),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "sigmoid": lambda input: (_constant(1, input) + (-input).exp()).reciprocal(),
    "copysign": _copysign,
    "atan2": _atan2,
    "nan_to_num": _nan_to_num,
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
