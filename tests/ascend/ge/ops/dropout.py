"""Dropout, whose mask is packed eight elements to a byte. The random stream is not CANN's."""

import math

import torch

from tests.ascend.ge.ops.dtypes import widen
from tests.ascend.ge.ops.registry import op

BITS = 1 << torch.arange(8)


def kept(mask, shape):
    return (mask[:, None] & BITS != 0).flatten()[: math.prod(shape)].view(shape)


@op("StatelessDropOutGenMask", index_operands=[0, 2, 3, 4])
def generate_mask(shape, keep_prob, seed, seed1, offset):
    generator = torch.Generator().manual_seed(hash((*seed, *seed1, *offset)) % 2**63)
    drawn = torch.rand(-(-math.prod(shape) // 128) * 16, 8, generator=generator) < keep_prob
    return (drawn * BITS).sum(1).to(torch.uint8)


@op("DropOutDoMask")
def apply_mask(x, mask, keep_prob):
    return (widen(x) * kept(mask, x.shape) / keep_prob).to(x.dtype)
