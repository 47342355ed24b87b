"""Stochastic rounding of fp32 values. It works out the narrow float's bits, so no cast has to round again."""

import math

import torch
from torch import Tensor

from compiled_optim.storage.bits import MANTISSA, bfloat16_of, bits_of, float_of, truncated
from compiled_optim.storage.noise import BITS

# The bits of the largest magnitude (fp8 has no infinity) and of a NaN; the integer type and its sign bit.
_CODES = {
    torch.float16: (0x7C00, 0x7E00, torch.int16, -0x8000),
    torch.float8_e4m3fn: (0x7E, 0x7F, torch.uint8, 0x80),
}


def round_stochastically(value: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Up or down, so that the mean is `value`."""
    if dtype == torch.bfloat16:  # Its subnormals are fp32's own.
        return bfloat16_of(bits_of(value) + noise, value)
    dropped, magnitude = _dropped_bits(dtype), value.abs()
    noise = noise * (1 << dropped - BITS) if dropped > BITS else noise >> BITS - dropped
    lift = _subnormal_lift(magnitude, dtype)
    return _narrowed(bits_of(magnitude + lift) + noise, lift, value, dtype)


def round_root_stochastically(root: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Up or down, so that the mean *square* is right. With the right mean, the square would be too large."""
    dropped, lift = _dropped_bits(dtype), _subnormal_lift(root, dtype)
    below = truncated(bits_of(root + lift), dropped)
    above = below + (1 << dropped)
    low, high = float_of(below) - lift, float_of(above) - lift
    chance = (noise.float() + 0.5) * 2.0**-BITS
    goes_up = chance * (high * high - low * low) < root * root - low * low
    return _narrowed(torch.where(goes_up, above, below), lift, root, dtype)


def _dropped_bits(dtype: torch.dtype) -> int:
    return MANTISSA + int(math.log2(torch.finfo(dtype).eps))


def _subnormal_lift(magnitude: Tensor, dtype: torch.dtype) -> Tensor:
    """Subnormals are spaced like the lowest normal numbers, so they are rounded there."""
    tiny = torch.finfo(dtype).tiny
    return (magnitude < tiny).float() * tiny


def _narrowed(lifted: Tensor, lift: Tensor, original: Tensor, dtype: torch.dtype) -> Tensor:
    """Truncates the bits of a lifted magnitude, and gives it the sign or the NaN of `original`."""
    largest, nan, integer, sign = _CODES[dtype]
    dropped, lowest_exponent = _dropped_bits(dtype), 127 + int(math.log2(torch.finfo(dtype).tiny))
    code = (lifted >> dropped) - (lowest_exponent - 1 << MANTISSA - dropped)
    code = torch.where(lift > 0, code - (1 << MANTISSA - dropped), code)
    code = torch.where(code > largest, largest, code)
    code = torch.where(bits_of(original) < 0, code + sign, code)
    return torch.where(original != original, nan, code).to(integer).view(dtype)
