"""Checks Muon's options, and gives those that choose a kernel the plain types that its rule expects."""

import math
import numbers
from typing import Any

from compiled_optim.rules.muon import require_adjustment
from compiled_optim.rules.ns_coefficients import NAMED
from compiled_optim.rules.rule import Group

_DEFAULT_STEPS = 5
# dion's names for our options. They are refused, since they would otherwise be ignored silently.
_DION_NAMES = {
    "mu": "momentum",
    "num_heads": "split",
    "split_sizes": "split",
    "adjust_lr": "adjust_lr_fn",
    "cautious_wd": "cautious_weight_decay",
}


def checked_options(group: Group) -> Group:
    """The values to put in place of the group's. Raises `ValueError` for one that Muon cannot take."""
    for theirs in filter(group.get, _DION_NAMES):
        raise ValueError(f"Muon has no option {theirs}. Use {_DION_NAMES[theirs]}")
    require_adjustment(group["adjust_lr_fn"])
    if not 0 <= (steps := _whole(group["ns_steps"], -1)) < 100:
        raise ValueError(f"ns_steps must be from 0 to 99, but is {group['ns_steps']!r}")
    options = {"ns_steps": steps, "ns_coefficients": _coefficients(group["ns_coefficients"], steps)}
    return options if group.get("split") is None else {**options, "split": _split(group["split"])}


def _coefficients(given: Any, steps: int) -> Any:
    if isinstance(given, str) and given in NAMED:
        return given
    if triple := _triple(given):
        return triple
    rounds = tuple(map(_triple, _items(given)))
    if not rounds or None in rounds:
        raise ValueError(
            f"ns_coefficients must be 3 numbers, a list with 3 for each round, or one of {list(NAMED)}, "
            f"but is {given!r}"
        )
    if steps not in (_DEFAULT_STEPS, len(rounds)):
        raise ValueError(f"ns_coefficients lists {len(rounds)} rounds, but ns_steps is {steps}")
    return rounds


def _triple(given: Any) -> tuple[float, ...] | None:
    try:
        values = tuple(map(float, _items(given)))
    except (TypeError, ValueError):
        return None
    return values if len(values) == 3 and all(map(math.isfinite, values)) else None


def _split(given: Any) -> int | tuple[int, ...]:
    sizes = tuple(_whole(size, 0) for size in _items(given))
    if min(sizes or [count := _whole(given, 0)]) < 1:
        raise ValueError(f"split must be a number of blocks or a list of their sizes, but is {given!r}")
    return sizes or count


def _items(given: Any) -> list[Any]:
    """The items of a list, an array or a config library's sequence. Empty for anything else."""
    given = given.tolist() if hasattr(given, "tolist") else given
    return list(given) if hasattr(given, "__iter__") and not isinstance(given, str) else []


def _whole(given: Any, otherwise: int) -> int:
    is_whole = isinstance(given, numbers.Real) and not isinstance(given, bool) and float(given).is_integer()
    return int(given) if is_whole or (isinstance(given, str) and given.isdecimal()) else otherwise
