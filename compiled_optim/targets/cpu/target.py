"""The `cpu` target: one generated C++ loop per kind, over a table of pointers."""

import ctypes
import os
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

from compiled_optim.ir.kernel import Kernel, KernelKey, Scalar
from compiled_optim.passes.build import build_kernel
from compiled_optim.targets.base import Bucket, Launch, TargetError
from compiled_optim.targets.cpu.build import load_library
from compiled_optim.targets.cpu.source import print_kernel

_IMPORTED_BY = os.getpid()


def thread_count() -> int:
    """One in a forked child, where OpenMP would wait for ever for its parent's threads."""
    return torch.get_num_threads() if os.getpid() == _IMPORTED_BY else 1


@dataclass(frozen=True)
class Program:
    kernel: Kernel
    function: Callable[..., None]

    def bind(
        self,
        rows: int,
        ends: int,
        addresses: int,
        scalar_sets: Sequence[Sequence[Scalar]],
        set_of_row: int = 0,
        amax: int = 0,
    ) -> Callable[[], None]:
        """The call to `step` in step.h. Tables are given by address and must outlive it."""
        starts = array("q", [index * rows for index in self.kernel.operands])
        scalars = array("d", [float(values[i]) for values in scalar_sets for i in self.kernel.scalars])
        return lambda: self.function(
            rows,
            thread_count(),
            ends,
            addresses,
            _address(starts),
            _address(scalars),
            set_of_row,
            amax,
        )


PROGRAMS: dict[KernelKey, Program] = {}
# Updates that were spelled differently can still print the same code.
_functions: dict[str, Callable[..., None]] = {}


def prepare(bucket: Bucket) -> Launch:
    if bucket.device.type != "cpu":
        raise TargetError(f"the cpu target cannot reach tensors on {bucket.device}")
    known = len(_functions)
    program = PROGRAMS.get(bucket.key) or PROGRAMS.setdefault(bucket.key, _compile(bucket.key))

    def run() -> torch.Tensor | None:
        ends, sets = array("q", list(accumulate(bucket.sizes))), array("i", bucket.set_of_row)
        amax = array("f", [0.0]) * (len(ends) * bucket.key.amax)
        tables = (
            _address(ends),
            _address(bucket.addresses),
            bucket.scalar_sets,
            _address(sets),
            _address(amax),
        )
        program.bind(len(ends), *tables)()
        return torch.frombuffer(amax, dtype=torch.float32).view(len(ends), -1) if amax else None

    return Launch(run, program.kernel, len(_functions) - known)


def _address(table: array) -> int:
    return table.buffer_info()[0]


def _compile(update: KernelKey) -> Program:
    kernel = build_kernel(update)
    source = print_kernel(kernel)
    if source not in _functions:
        function = load_library(source).step
        function.argtypes = (ctypes.c_int64, ctypes.c_int, *[ctypes.c_void_p] * 6)
        function.restype = None
        _functions[source] = function
    return Program(kernel, _functions[source])
