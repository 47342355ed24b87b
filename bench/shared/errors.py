"""Failures that the command line reports as a message, without a traceback."""

import sys
from collections.abc import Callable


class BenchError(Exception):
    """The benchmark cannot run as asked."""


class Disagreement(BenchError):
    """A row computes something other than the reference, so its speed would mean nothing."""


def exit_status(program: str, run: Callable[[], object]) -> int:
    """Run a command and print its error: 1 for a disagreement, 2 for bad input."""
    try:
        run()
    except BenchError as error:
        print(f"{program}: error: {error}", file=sys.stderr)
        return 1 if isinstance(error, Disagreement) else 2
    return 0
