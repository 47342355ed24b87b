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

_DROPPED = MANTISSA - 3
# The level of offset 0. Lower ones would decay into subnormals, on which processors are slow.
_LOWEST = 80
_SIGN = 0x80


def _not_finite(signed: bool) -> int:
    """The code for a value that is not finite. It decodes to NaN, or in a second moment to infinity."""
    return 0x7F if signed else 0xFF


def _integer(value: int, like: Tensor) -> Tensor:
    return torch.scalar_tensor(value, dtype=torch.int32, device=like.device)


def decode(stored: Tensor, offsets: Tensor, signed: bool) -> Tensor:
    byte, top = stored.view(torch.uint8).int(), _not_finite(signed)
    code = byte & top if signed else byte
    value = float_of((code + spread_blocks(offsets.int() + _LOWEST, byte)) * (1 << _DROPPED))
    value = torch.where(code == 0, 0.0, torch.where(code == top, math.nan if signed else math.inf, value))
    return torch.where(byte >= _SIGN, -value, value) if signed else value


def encode(value: Tensor, signed: bool, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """The bytes and the offsets of fp32 values. `noise` has 20 bits. Without it, they round to nearest."""
    top, is_finite = _not_finite(signed), value.abs() < 2.0**127
    size = bits_of(torch.where(is_finite, value.abs(), 0.0))
    raised = size + (1 << _DROPPED - 1 if noise is None else noise)
    highest = bits_of(block_max(float_of(raised))) >> _DROPPED
    base = torch.maximum(highest - (top - 1), _integer(_LOWEST, size))
    # A second moment must not round to zero, or the next update would divide by eps alone.
    least = _integer(0, size) if signed else torch.minimum(size, _integer(1, size))
    code = torch.where(is_finite, torch.maximum((raised >> _DROPPED) - spread_blocks(base, size), least), top)
    if signed:
        code = torch.where(bits_of(value) < 0, code + _SIGN, code)
    return code.to(torch.uint8).view(torch.int8), (base - _LOWEST).to(torch.int16)
