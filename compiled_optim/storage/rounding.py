"""Stochastic rounding of fp32 values to those that a narrower dtype holds exactly."""

import math

import torch
from torch import Tensor

from compiled_optim.storage.bits import MANTISSA, bits_of, float_of, truncated
from compiled_optim.storage.noise import BITS


def round_stochastically(value: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Up or down, so that the mean is `value`."""
    dropped = _dropped_bits(dtype)
    noise = noise * (1 << dropped - BITS) if dropped > BITS else noise
    noise = noise >> BITS - dropped if dropped < BITS else noise
    if dtype == torch.bfloat16:  # Its subnormals are fp32's own.
        rounded = float_of(truncated(bits_of(value) + noise, dropped))
    else:
        lift = _subnormal_lift(value.abs(), dtype)
        magnitude = float_of(truncated(bits_of(value.abs() + lift) + noise, dropped)) - lift
        rounded = torch.where(value < 0, 0 - magnitude, magnitude)  # Never -0, which would reload as +0.
    return torch.where(value != value, value, rounded)


def round_root_stochastically(root: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Up or down, so that the mean *square* is right. With the right mean, the square would be too large."""
    dropped, lift = _dropped_bits(dtype), _subnormal_lift(root, dtype)
    below = truncated(bits_of(root + lift), dropped)
    low, high = float_of(below) - lift, float_of(below + (1 << dropped)) - lift
    chance = (noise.float() + 0.5) * 2.0**-BITS
    return torch.where(chance * ((high - low) * (high + low)) < (root - low) * (root + low), high, low)


def _dropped_bits(dtype: torch.dtype) -> int:
    return MANTISSA + int(math.log2(torch.finfo(dtype).eps))


def _subnormal_lift(magnitude: Tensor, dtype: torch.dtype) -> Tensor:
    """Subnormals are spaced like the lowest normal numbers, so they are rounded there."""
    tiny = torch.finfo(dtype).tiny
    return (magnitude < tiny).float() * tiny
