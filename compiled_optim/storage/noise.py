"""Noise for stochastic rounding: a hash of the element's position and its parameter, offset anew each step.

It keeps no state, so it is the same on every thread count and replica, and after a resume.
"""

import torch
from torch import Tensor

BITS = 16
LINEAR_BITS = 20
# Below 2**26, so that a square is exact in fp64.
_PRIME = 67108859
_GOLDEN = (5**0.5 - 1) / 2


def _modulo(value: Tensor) -> Tensor:
    return value - (value / float(_PRIME)).floor() * float(_PRIME)


def _key(linear: Tensor) -> Tensor:
    reduced = _modulo(linear)
    return _modulo(reduced * reduced)


def _middle_of_square(value: Tensor) -> Tensor:
    low = value & 0x7FFF
    return (low * low) >> 7


def _offset(numbers: Tensor, offset: Tensor, bits: int = BITS) -> Tensor:
    return (numbers + offset.int()) & ((1 << bits) - 1)


class Noise:
    """Numbers below `2**BITS`, one for each element."""

    def __init__(self, steps_taken: Tensor, seed: Tensor, position: Tensor) -> None:
        self._steps_taken, self._position, self._draws = steps_taken, position, 0
        start = seed * 25633301.0 + 12345701.0
        self._tensor_key, self._step_key = _key(start), _key(start + (steps_taken + 1) * 41475559.0)
        # Factors stay within 15 bits, so that nothing overflows int32.
        low, high = position & 0x7FFF, (position >> 15) & 0x7FFF
        line = low * self._odd_factor(self._tensor_key) + high * self._odd_factor(self._tensor_key)
        # The middle of a square breaks up the line's regular pattern. It takes two to look random.
        self._spread = ((line & 0xFFFF) + _middle_of_square(_middle_of_square(line) + (line >> 15))) & 0xFFFF
        # With an offset alone, elements whose numbers lie close would round alike at every step.
        self._shuffled = (self._spread * self._odd_factor(self._step_key)) & 0xFFFF

    def independent(self) -> Tensor:
        """Noise that is independent of the element's other noise, in this step and all others."""
        return _offset(self._shuffled, self._draw(self._step_key, BITS))

    def even(self) -> Tensor:
        """Noise spread evenly over consecutive steps, so that the rounding errors of a drift cancel."""
        turns = self._steps_taken * _GOLDEN + self._tensor_key / float(_PRIME)
        return _offset(self._spread, ((turns - turns.floor()) * 2.0**BITS).floor().to(torch.float32))

    def linear(self, bits: int = BITS) -> Tensor:
        """As `independent`, but of up to `LINEAR_BITS`, and without the hash, which is five times the work.

        The numbers of one step lie on a line. Its slope is drawn anew each step, so over time two elements
        are unrelated too, unless they lie a multiple of 2048 apart. A longer line would overflow int32.
        """
        line = (self._position & 0x7FF) * self._draw(self._step_key, bits).int()
        return _offset(line, self._draw(self._step_key, bits), bits)

    def _odd_factor(self, key: Tensor) -> Tensor:
        return (self._draw(key, 13) * 2 + (2**14 + 1)).int()

    def _draw(self, key: Tensor, bits: int) -> Tensor:
        """A new number for the whole tensor.

        It does not use earlier draws, or Inductor takes exponential time.
        """
        self._draws += 1
        drawn = _modulo(key * (key + float(7654321**self._draws % _PRIME)))
        return (drawn * (2**bits / _PRIME)).floor().to(torch.float32)
