"""Noise for stochastic rounding: a hash of the step, the parameter's number and the element's position.

It keeps no state, so it is the same on every thread count and replica, and after a resume.
"""

import torch
from torch import Tensor

BITS = 16
# Below 2**26, so that a square is exact in fp64.
_PRIME = 67108859


def _modulo(value: Tensor) -> Tensor:
    return value - (value / float(_PRIME)).floor() * float(_PRIME)


def _middle_of_square(value: Tensor) -> Tensor:
    low = value & 0x7FFF
    return (low * low) >> 7


class Noise:
    """Each call gives every element a number below `2**BITS`, independent of its earlier ones."""

    def __init__(self, steps_taken: Tensor, seed: Tensor, position: Tensor) -> None:
        linear = _modulo(steps_taken * 41475559.0 + seed * 25633301.0 + 12345701.0)
        self._key, self._draws = _modulo(linear * linear), 0
        # Factors stay within 15 bits, so that nothing overflows int32.
        low, high = position & 0x7FFF, (position >> 15) & 0x7FFF
        line = low * self._odd_factor() + high * self._odd_factor()
        # The middle of a square breaks up the line's regular pattern. It takes two to look random.
        mixed = _middle_of_square(_middle_of_square(line) + (line >> 15))
        self._spread = (line & 0xFFFF) + mixed

    def __call__(self) -> Tensor:
        return (self._spread + self._draw(BITS).int()) & ((1 << BITS) - 1)

    def _odd_factor(self) -> Tensor:
        return (self._draw(13) * 2 + (2**14 + 1)).int()

    def _draw(self, bits: int) -> Tensor:
        """One number for the whole tensor. Draws are not chained: Inductor takes exponential time on that."""
        self._draws += 1
        drawn = _modulo(self._key * (self._key + float(7654321**self._draws % _PRIME)))
        return (drawn * (2**bits / _PRIME)).floor().to(torch.float32)
