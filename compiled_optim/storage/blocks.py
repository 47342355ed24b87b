"""8-bit state: floats with three bits of mantissa, whose exponents count from an offset for each block.

A level is the top of an fp32 magnitude's bits, so there are 8 to an octave. A byte is a level less its
block's offset. Every stored value lies on one fixed grid, so a new offset rounds nothing that stays in range.
The range is 2**15 below a block's largest value, or 2**31 for a second moment, which needs no sign.
"""

import math

import torch
from torch import Tensor

from compiled_optim.ir.whole_ops import block_max, spread_blocks
from compiled_optim.storage.bits import MANTISSA, bits_of, float_of
from compiled_optim.storage.noise import BITS

_DROPPED = MANTISSA - 3
# The level of offset 0. Lower ones would decay into subnormals, on which processors are slow.
_LOWEST = 80
_SIGN = 0x80


def _not_finite(signed: bool) -> int:
    """The largest code. It reads as NaN, or in a second moment as infinity."""
    return 0x7F if signed else 0xFF


def decode(stored: Tensor, offsets: Tensor, signed: bool) -> Tensor:
    byte, top = stored.view(torch.uint8).int(), _not_finite(signed)
    code = byte & top if signed else byte
    value = float_of((code + spread_blocks(offsets.int() + _LOWEST, byte)) * (1 << _DROPPED))
    value = torch.where(code == 0, 0.0, torch.where(code == top, math.nan if signed else math.inf, value))
    return torch.where(byte >= _SIGN, -value, value) if signed else value


def encode(value: Tensor, signed: bool, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """The bytes and the offsets of fp32 values. Without `noise` they are rounded to nearest."""
    top, is_finite = _not_finite(signed), value.abs() < 2.0**127
    size = torch.where(is_finite, value.abs(), 0.0)
    bump = 1 << _DROPPED - 1 if noise is None else noise * (1 << _DROPPED - BITS)
    level = ((bits_of(size) + bump) >> _DROPPED).float()
    base = (block_max(level) - (top - 1)).clamp(min=_LOWEST)
    code = level - spread_blocks(base, level)
    # Beside a first moment that is not zero, a second moment of zero would make the next update explode.
    code = code.clamp(min=0.0) if signed else torch.where(size > 0, code.clamp(min=1.0), 0.0)
    code = torch.where(is_finite, code, float(top))
    if signed:
        code = torch.where(bits_of(value) < 0, code + _SIGN, code)
    return code.int().to(torch.uint8).view(torch.int8), (base - _LOWEST).int().to(torch.int16)
