"""Stochastic rounding of fp32 values. It computes the narrow float's bits, so no cast rounds again."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from compiled_optim.storage.bits import MANTISSA, bfloat16_of, bits_of, float_of, truncated
from compiled_optim.storage.noise import BITS


class _Codes(NamedTuple):
    largest: int  # Infinity, where the format has one.
    nan: int
    sign: int
    integer: torch.dtype


_CODES = {
    torch.float16: _Codes(0x7C00, 0x7E00, -0x8000, torch.int16),
    torch.float8_e4m3fn: _Codes(0x7E, 0x7F, 0x80, torch.uint8),
}


def round_stochastically(value: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Round up or down at random, so that the expected result is `value`."""
    if dtype == torch.bfloat16:  # It has fp32's exponents, so subnormals need no care.
        return bfloat16_of(bits_of(value) + noise, value)
    dropped, magnitude = _dropped_bits(dtype), value.abs()
    noise = noise * (1 << dropped - BITS) if dropped > BITS else noise >> BITS - dropped
    lift = _subnormal_lift(magnitude, dtype)
    code = _code_of(bits_of(magnitude + lift) + noise, lift, dtype)
    return _narrowed(torch.where(bits_of(value) < 0, code + _CODES[dtype].sign, code), value, dtype)


def round_root_stochastically(root: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Round up or down at random, so that the expected *square* is right.

    An unbiased root would inflate it.
    """
    dropped, lift = _dropped_bits(dtype), _subnormal_lift(root, dtype)
    below = truncated(bits_of(root + lift), dropped)
    above = below + (1 << dropped)
    low, high = float_of(below) - lift, float_of(above) - lift
    chance = (noise.float() + 0.5) * 2.0**-BITS
    goes_up = chance * (high * high - low * low) < root * root - low * low
    return _narrowed(_code_of(torch.where(goes_up, above, below), lift, dtype), root, dtype)


def _dropped_bits(dtype: torch.dtype) -> int:
    return MANTISSA + int(math.log2(torch.finfo(dtype).eps))


def _subnormal_lift(magnitude: Tensor, dtype: torch.dtype) -> Tensor:
    """What to add to a subnormal, to round it among the lowest normal numbers, whose spacing is the same."""
    tiny = torch.finfo(dtype).tiny
    return torch.where(magnitude < tiny, tiny, 0.0).float()


def _code_of(lifted: Tensor, lift: Tensor, dtype: torch.dtype) -> Tensor:
    """Truncates the bits of a lifted magnitude to those of `dtype`."""
    dropped, lowest_exponent = _dropped_bits(dtype), 127 + int(math.log2(torch.finfo(dtype).tiny))
    # The lift's exponent is odd, so its lowest bit is the one that lifting added.
    lowered = lifted - (bits_of(lift) & 1 << MANTISSA)
    code = (lowered >> dropped) - (lowest_exponent - 1 << MANTISSA - dropped)
    return torch.where(code > _CODES[dtype].largest, _CODES[dtype].largest, code)


def _narrowed(code: Tensor, original: Tensor, dtype: torch.dtype) -> Tensor:
    """The value that has these bits, or NaN where `original` is."""
    return torch.where(original != original, _CODES[dtype].nan, code).to(_CODES[dtype].integer).view(dtype)
