"""An fp32 value behind a 16-bit weight: as a copy, or as the bits that the weight lacks.

A master only adds precision. If the weight is overwritten, as by loading, the new weight wins.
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
    """The remainder for a weight cast from `master`. It is one bit off where a tie went towards zero."""
    weight, remainder = split(master)
    return torch.where(weight == master.to(torch.bfloat16), remainder, 0x7FFF)
