"""How many threads a step on the host takes, and how many cores are this rank's to use."""

import contextlib
import functools
import math
import numbers
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

_IMPORTED_BY = os.getpid()
# The number of ranks on this machine, as torchrun, DeepSpeed, Open MPI, MPICH and Slurm give it.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)
_SYSTEM = Path("/sys")
# OpenMP ends the process if it cannot start a thread.
_MOST = 1024


def checked_threads(value: Any) -> int | None:
    """A user's `threads` as a count, or None for torch's."""
    if value == "auto":
        return share_of_cores()
    count = int(value) if isinstance(value, str) and value.isdecimal() else value
    if count is not None and (
        isinstance(count, bool) or not isinstance(count, numbers.Integral) or not 0 <= int(count) <= _MOST
    ):
        raise ValueError(f'threads must be "auto", a count up to {_MOST}, 0 or None, but is {value!r}')
    return int(count) if count else None


def thread_count(chosen: int | None = None) -> int:
    """The threads to use. Always 1 in a forked child, where OpenMP would hang waiting for its parent's."""
    return (chosen or torch.get_num_threads()) if os.getpid() == _IMPORTED_BY else 1


def share_of_cores() -> int:
    """The physical cores that this process may run on, less those that the machine's other ranks need."""
    allowed = _allowed(0)
    # A rank that is bound to its cores has had its share already. Its launcher still sees those of all ranks.
    pool = min(_count_cores(allowed | _allowed(os.getppid())), _quota())
    return max(1, min(_count_cores(allowed), int(pool / _local_ranks())))


def _allowed(process: int) -> set[int]:
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    try:
        return os.sched_getaffinity(process)
    except OSError:  # The launcher has gone.
        return set()


def _count_cores(processors: Iterable[int]) -> int:
    """The physical cores behind these processors. A second hardware thread adds no memory bandwidth."""
    siblings = "devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({_read(_SYSTEM / siblings.format(number)) or number for number in processors})


def _quota() -> float:
    """The cores' worth of time that a container may use, under cgroup v2 or v1."""
    folder = _SYSTEM / "fs/cgroup"
    limit = _read(folder / "cpu.max").split() or [
        _read(folder / f"cpu/cpu.cfs_{name}_us") for name in ("quota", "period")
    ]
    return int(limit[0]) / int(limit[1]) if all(map(str.isdecimal, limit)) else math.inf


def _local_ranks() -> int:
    counts = (re.match(r"[1-9]\d*", os.environ.get(name, "")) for name in _LOCAL_RANKS)
    return next((int(count[0]) for count in counts if count), 1)


@functools.cache
def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(encoding="ascii").strip()
    return ""
