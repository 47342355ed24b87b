"""The rows of a benchmark, once they are checked and before they are timed."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from compiled_optim.measure.ranks import Ranks


class Entry(NamedTuple):
    name: str
    step: Callable[[], object]
    first_call_s: float
    difference: float | None
    note: str = ""


class Comparison(NamedTuple):
    # The first is the baseline.
    entries: list[Entry]
    # The optimizer that `explain` reports on.
    compiled: Any
    ranks: Ranks
    # Called before each step, if the rows share their weights.
    reset: Callable[[], None] | None = None


class Progress:
    """A bar on stderr."""

    def __init__(self, stages: int, is_shown: bool) -> None:
        self._stages, self._done, self._is_shown = stages, 0, is_shown

    def advance(self, label: str) -> None:
        self._print(f"\r[{'#' * self._done:<{self._stages}}] {label:<50}")
        self._done += 1

    def close(self) -> None:
        self._print(f"\r{'':<{self._stages + 53}}\r")

    def _print(self, text: str) -> None:
        if self._is_shown:
            print(text, end="", file=sys.stderr, flush=True)
