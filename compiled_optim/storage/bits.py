"""Operations on the bits of fp32 values. None overflows an integer, since devices disagree on the result."""

import torch
from torch import Tensor

MANTISSA = 23


def bits_of(value: Tensor) -> Tensor:
    return value.view(torch.int32)


def float_of(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def truncated(bits: Tensor, count: int) -> Tensor:
    """Clear the lowest `count` bits."""
    return bits & -(1 << count)


def power_below(magnitude: Tensor) -> Tensor:
    return float_of(truncated(bits_of(magnitude), MANTISSA))


def power_above(magnitude: Tensor) -> Tensor:
    return float_of(truncated(bits_of(magnitude) + ((1 << MANTISSA) - 1), MANTISSA))


def bfloat16_of(bits: Tensor, original: Tensor) -> Tensor:
    """The upper half of `bits`, or NaN where `original` is: a NaN's bits can carry into its sign."""
    return torch.where(original != original, 0x7FC0, bits >> 16).to(torch.int16).view(torch.bfloat16)
