"""The `cpu` target: one generated C++ loop per kernel, over a table of addresses."""

import ctypes
import functools
import threading
from array import array
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim.ir.kernel import Kernel, KernelKey
from compiled_optim.passes.build import build_kernel
from compiled_optim.passes.kernel.stage_formula import Stages, stages_of
from compiled_optim.targets.base import Bucket, Launch, Target, TargetError
from compiled_optim.targets.cpu.build import load_library
from compiled_optim.targets.cpu.source import Printer, may_reorder
from compiled_optim.targets.cpu.stage import StageProgram
from compiled_optim.targets.cpu.threads import thread_count


class Program(NamedTuple):
    kernel: Kernel
    # `step` in step.h.
    function: Callable[..., None]


PROGRAMS: dict[KernelKey, Program] = {}
STAGE_PROGRAMS: dict[KernelKey, StageProgram] = {}
# Updates that were spelled differently can still print the same code.
_functions: dict[str, Callable[..., None]] = {}


class CpuTarget(Target):
    name = "cpu"
    takes_addresses = True
    rereads_buckets = True

    def __init__(self, compiler_config: Any = None) -> None:
        super().__init__(compiler_config)
        # For each thread that steps: what stages keep while they work on a tensor.
        self._memory: dict[int, Tensor] = {}
        self._measure = functools.lru_cache(256)(StageProgram.measure)

    def prepare(self, bucket: Bucket) -> Launch:
        if bucket.device.type != "cpu":
            raise TargetError(f"the cpu target cannot reach tensors on {bucket.device}")
        if stages := stages_of(bucket.key):
            return self._prepare_stages(bucket, stages)
        key, known = bucket.key, len(_functions)
        kernel, function = PROGRAMS.get(key) or PROGRAMS.setdefault(key, _compile(key))
        rows, set_of_row = len(bucket.sizes), array("i", bucket.set_of_row)
        starts = array("q", [index * rows for index in kernel.operands])

        def run() -> None:
            scalars = _scalars(bucket, kernel)
            function(
                rows,
                thread_count(self.threads),
                bucket.ends.buffer_info()[0],
                bucket.addresses.buffer_info()[0],
                starts.buffer_info()[0],
                scalars.buffer_info()[0],
                set_of_row.buffer_info()[0],
            )

        return Launch(run, kernel, len(_functions) - known)

    def _prepare_stages(self, bucket: Bucket, stages: Stages) -> Launch:
        key, known, threads = bucket.key, len(STAGE_PROGRAMS), thread_count(self.threads)
        program = STAGE_PROGRAMS.get(key) or STAGE_PROGRAMS.setdefault(key, StageProgram(key, stages))
        grids, thread_bytes, shared_bytes = self._measure(program, bucket.grids)
        needed, memory = threads * thread_bytes + shared_bytes, self._memory.get(threading.get_ident())
        if memory is None or memory.numel() < needed:
            memory = self._memory[threading.get_ident()] = torch.empty(
                needed, dtype=torch.uint8, device="cpu"
            )

        def run() -> None:
            scalars = array("d", chain.from_iterable(bucket.scalar_sets))  # type: ignore[type-var]
            tables = bucket.addresses, scalars, array("i", bucket.set_of_row)
            program.run(grids, threads, thread_bytes, memory.data_ptr(), *tables)

        return Launch(run, program.kernel, len(STAGE_PROGRAMS) - known)


def _scalars(bucket: Bucket, kernel: Kernel) -> "array[float]":
    return array("d", [values[index] for values in bucket.scalar_sets for index in kernel.scalars])  # type: ignore[misc]


def _compile(key: KernelKey) -> Program:
    kernel = build_kernel(key)
    source = Printer(kernel).source()
    if source not in _functions:
        function = load_library(source, reorder=may_reorder(key)).step
        function.argtypes = (ctypes.c_int64, ctypes.c_int, *[ctypes.c_void_p] * 5)
        function.restype = None
        _functions[source] = function
    return Program(kernel, _functions[source])
