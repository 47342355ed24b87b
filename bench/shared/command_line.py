"""The command line that all benchmark programs share: common options, set-up and exit status."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.shared.devices import DEVICES, open_device
from bench.shared.errors import BenchError, Disagreement
from bench.shared.instruction_set import INSTRUCTION_SETS, use_instruction_set
from bench.shared.preflight import TARGETS, at_least, require_compiling_enabled

_COMMON: dict[str, dict[str, Any]] = {
    "--device": {"choices": DEVICES, "default": "cpu"},
    "--instruction-set": {
        "choices": ["native", *INSTRUCTION_SETS],
        "default": "native",
        "help": "of our CPU kernels and torch's, on x86-64; portable and baseline both mean SSE2",
    },
    "--target": {"choices": TARGETS, "default": "auto", "help": "for our rows"},
    "--rounds": {"type": at_least(2), "help": "timed steps per row"},
    "--out": {"type": Path, "default": Path("bench-results"), "help": "folder for the results"},
}


class CommandLine(argparse.ArgumentParser):
    def __init__(self, program: str, description: str | None, lacks: tuple[str, ...] = ()) -> None:
        """It has every common option but those that the program `lacks`."""
        super().__init__(f"python -m {program}", description=description)
        self._program = program
        for name in (name for name in _COMMON if name not in lacks):
            self.add_argument(name, **_COMMON[name])

    def run(self, benchmark: Callable[[argparse.Namespace], object], argv: list[str] | None) -> int:
        """Set the machine up and run. Returns the exit status: 1 for a disagreement, 2 for bad input."""
        arguments = self.parse_args(argv)
        try:
            use_instruction_set(getattr(arguments, "instruction_set", "native"))
            require_compiling_enabled()
            open_device(getattr(arguments, "device", "cpu"))
            benchmark(arguments)
        except BenchError as error:
            print(f"{self._program}: error: {error}", file=sys.stderr)
            return 1 if isinstance(error, Disagreement) else 2
        return 0
