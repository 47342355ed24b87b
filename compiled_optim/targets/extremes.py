"""Extreme inputs for the first-use check (zeros, subnormals, huge values, inf, NaN), and valid results."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Each gives the factors that turn values near 1 into extreme ones of a dtype.
Factors = Callable[[torch.finfo], tuple[float, ...]]


def finite_factors(limits: torch.finfo) -> tuple[float, ...]:
    """Zero, a subnormal, and a huge value whose square is finite."""
    return 0.0, limits.tiny / 8, limits.max**0.39


def huge_factors(limits: torch.finfo) -> tuple[float, ...]:
    """A finite value whose square is not."""
    return (limits.max**0.8,)


def overflowing_factors(limits: torch.finfo) -> tuple[float, ...]:
    """Huge values, inf and NaN. They get a separate run, since in a sum they would hide the other cases."""
    return *huge_factors(limits), math.inf, math.nan


class Extremes(NamedTuple):
    buffers: list[Tensor]
    # The elements at which no operand was changed.
    is_ordinary: Tensor

    def flushed(self) -> list[Tensor]:
        """The buffers as a device without subnormals reads them."""
        return [
            buffer * (buffer.abs() >= torch.finfo(buffer.dtype).tiny) if is_float(buffer) else buffer
            for buffer in self.buffers
        ]


def is_float(tensor: Tensor) -> bool:
    """Whether it is a float of 16 bits or more.

    fp8 is left out: a step scales it into range, and releases of torch differ on what lies beyond.
    """
    return tensor.is_floating_point() and tensor.itemsize > 1


def planted(examples: Sequence[Tensor], blocked: Sequence[int], factors: Factors) -> Extremes:
    """Copies in which each operand has each extreme value: beside ordinary values, and beside zeros.

    The second is an embedding's unused row, whose gradient is zero while its state decays.
    """
    buffers = [example.clone() for example in examples]
    cases = [
        (index, factor, is_idle)
        for index, buffer in enumerate(buffers)
        if is_float(buffer)
        for factor, is_idle in itertools.product(factors(torch.finfo(buffer.dtype)), (False, True))
    ]
    is_ordinary = torch.ones(len(buffers[0]), dtype=torch.bool, device="cpu")
    for number, (index, factor, is_idle) in enumerate(cases):
        # An odd period puts each case in every lane of a vector.
        places = slice(2 * number + 1, None, 2 * len(cases) + 1)
        for other in range(1, len(buffers)) if is_idle else ():
            if other not in blocked:
                buffers[other][places].zero_()
        buffers[index][places] = examples[index][places].double() * factor
        is_ordinary[places] = False
    return Extremes(buffers, is_ordinary)


def is_plausible(
    found: Tensor, references: Sequence[Tensor], bound: float, outliers: float, may_saturate: bool
) -> bool:
    """Whether each element is close to that of some reference. inf and NaN count as equal.

    A share of `outliers` may be other numbers, but none may be an infinity or a NaN.
    """
    found, wanted = found.double(), torch.stack(list(references)).double()
    is_lost, may_be_lost = ~found.isfinite(), ~wanted.isfinite().all(0)
    if (is_lost & ~may_be_lost).any():
        return False
    fits = is_lost | torch.isclose(found, wanted, bound, bound / 2).any(0)
    if may_saturate:
        fits |= may_be_lost
    return bool((~fits).sum() <= outliers * fits.numel())
