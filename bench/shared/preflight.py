"""Checks that the commands make before they spend minutes."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

from bench.shared.case import Case
from bench.shared.errors import BenchError
from compiled_optim.measure import memory

TARGETS = ("auto", "cpu", "triton", "inductor", "ascend", "eager")


def at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, not {text}")
        return int(text)

    return integer


def multiple_of_4(text: str) -> int:
    if int(text) < 4 or int(text) % 4:
        raise argparse.ArgumentTypeError(f"must be a positive multiple of 4, not {text}")
    return int(text)


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"must be positive and finite, not {text}")
    return float(text)


def require_compiling_enabled() -> None:
    for variable in ("COMPILED_OPTIM_DISABLE", "TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE"):
        if os.environ.get(variable, "0") not in ("", "0"):
            raise BenchError(f"{variable} is set, so eager steps would be timed as compiled: unset it")


def require_memory(case: Case, rows: int, needed_bytes: int, option: str = "--rows") -> None:
    """Interleaving keeps all rows alive at once, and running out of host memory kills without a message."""
    capacity = memory.capacity_bytes(case.device)
    if needed_bytes > capacity:
        raise BenchError(
            f"{case} needs about {needed_bytes / 2**30:.0f} GiB for {rows} rows and the device has "
            f"{capacity / 2**30:.0f} GiB: choose fewer with {option}"
        )


def prepare_output_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BenchError(f"cannot use {folder} for --out: {error.strerror}") from error
    if not os.access(folder, os.W_OK):
        raise BenchError(f"cannot use {folder} for --out: it is not writable")
