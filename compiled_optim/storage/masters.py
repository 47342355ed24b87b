"""An fp32 value behind a 16-bit weight: as a copy, or as the bits that the weight lacks.

The weight stays the truth. A master only adds precision to it, so weights that were loaded since count.
"""

import torch
from torch import Tensor

from compiled_optim.ir.whole_ops import reconciled as reconciled
from compiled_optim.storage.bits import bfloat16_of, bits_of, float_of


def joined(weight: Tensor, remainder: Tensor) -> Tensor:
    wide = weight.float()
    value = float_of(bits_of(wide) + remainder.int())
    # A remainder that is left from another weight could turn a zero or an infinity into a NaN.
    return torch.where(value != value, wide, value)


def split(value: Tensor) -> tuple[Tensor, Tensor]:
    """Transformer Engine's split: the low half as a signed number, so ties round away from zero."""
    raised = bits_of(value) + 0x8000
    return bfloat16_of(raised, value), ((raised & 0xFFFF) - 0x8000).to(torch.int16)


def remainder_beside_cast(master: Tensor) -> Tensor:
    """For a weight that was cast from `master`. Where that broke a tie towards zero, this is one bit off."""
    weight, remainder = split(master)
    return torch.where(weight == master.to(torch.bfloat16), remainder, 0x7FFF)
