"""Checks that two rows of a benchmark take the same steps. Otherwise their times cannot be compared."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from compiled_optim.measure.ranks import Ranks
from compiled_optim.state.shards import local

CHECKED_STEPS = 3
# Relative to the update. It allows for matrix products in 16 bits, and for signs of sums that are near 0.
_TOLERANCE = 0.03


class Distances(NamedTuple):
    """Norms over all weights, on all ranks."""

    apart: float
    update: float
    expected_update: float
    rounding: float


def on_host(params: list[Tensor]) -> list[Tensor]:
    """Copies of this rank's parts."""
    return [local(param).detach().to("cpu", copy=True) for param in params]


def distances(found: list[Tensor], expected: list[Tensor], start: list[Tensor], ranks: Ranks) -> Distances:
    squares = torch.zeros(4, dtype=torch.float64)
    for row in zip(found, expected, start, strict=True):
        wide, rounding = torch.promote_types(row[0].dtype, torch.float32), torch.finfo(row[0].dtype).eps
        weight, wanted, before = (local(tensor).detach().to("cpu", wide) for tensor in row)
        parts = weight - wanted, weight - before, wanted - before, wanted * rounding
        squares += torch.stack([part.norm() for part in parts]).double() ** 2
    return Distances(*map(math.sqrt, ranks.sum(*squares.tolist())))


def checked_difference(name: str, found: Distances, noise: float = 0.0) -> float:
    """The distance from the eager weights, relative to the update. Raises if it exceeds rounding and `noise`.

    `noise` is how far two eager runs are apart. It can exceed the update, so lengths are compared too.
    """
    apart, update, expected, rounding = found
    is_near = apart <= _TOLERANCE * expected + 2 * (rounding + noise)
    if not (is_near and max(update, expected) <= 2 * (min(update, expected) + rounding)):
        raise RuntimeError(
            f"After {CHECKED_STEPS} steps, {name!r} is {apart:.2g} away from the eager weights, "
            f"which have moved by {expected:.2g}. Its time would mean nothing. Are all gradients finite?"
        )
    if not expected:
        raise ValueError(
            f"{CHECKED_STEPS} steps have moved no weight, so their time would mean nothing. "
            "Is the learning rate 0, or are the steps skipped for a gradient that is not finite?"
        )
    return apart / expected
