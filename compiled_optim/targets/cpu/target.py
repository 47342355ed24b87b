"""The `cpu` target: one generated C++ loop per kernel, over a table of addresses."""

import ctypes
import functools
import math
import threading
from array import array
from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim._torch.tensors import guard
from compiled_optim.ir import layout
from compiled_optim.ir.kernel import Kernel, KernelKey
from compiled_optim.ir.ops import FLOATS
from compiled_optim.passes.analysis.nodes import value_of
from compiled_optim.passes.build import build_kernel
from compiled_optim.passes.kernel.stage_formula import Stages, stages_of
from compiled_optim.targets.base import Bucket, Launch, Target, TargetError
from compiled_optim.targets.cpu.build import load_library
from compiled_optim.targets.cpu.source import Printer, with_runtime
from compiled_optim.targets.cpu.stage import StageProgram
from compiled_optim.targets.cpu.threads import thread_count

_NORM_BLOCK = 1 << 18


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
    # How many gradients `norm` last took, and a guard on their layouts.
    _dense: tuple[int, Callable[..., bool]] = (-1, bool)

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

        def run() -> Tensor | None:
            rows = len(bucket.sizes)
            starts = array("q", [index * rows for index in kernel.operands])
            scalars = _scalars(bucket, kernel)
            amax = array("f", bytes(4 * rows * key.amax))
            tables = bucket.ends, bucket.addresses, starts, scalars, array("i", bucket.set_of_row), amax
            function(rows, thread_count(self.threads), *[table.buffer_info()[0] for table in tables])
            return torch.frombuffer(amax, dtype=torch.float32).view(rows, -1) if amax else None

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

    def norm(self, grads: list[Tensor], order: float) -> Tensor:
        if len(grads) != self._dense[0] or not self._dense[1](*grads):
            if not all(
                g.is_cpu and not layout.why_unreachable((g,)) and layout.is_uniform((g,)) for g in grads
            ):
                return super().norm(grads, order)
            self._dense = len(grads), guard(grads)
        return torch.scalar_tensor(native_norm(grads, self.threads), dtype=torch.float64, device="cpu")


def _scalars(bucket: Bucket, kernel: Kernel) -> "array[float]":
    return array("d", [values[index] for values in bucket.scalar_sets for index in kernel.scalars])  # type: ignore[misc]


def native_norm(tensors: Sequence[Tensor], threads: int | None = None) -> float:
    """The L2 norm of dense CPU tensors, summed in fp64 so that it is finite exactly when they all are."""
    addresses = array("Q", list(map(Tensor.data_ptr, tensors)))
    layout.refuse_freed(tensors, addresses)
    ends = array("q", list(accumulate(map(Tensor.numel, tensors))))
    dtypes = array("q", [FLOATS.index(tensor.dtype) for tensor in tensors])
    tables = (ends, addresses, dtypes, array("d", [0.0]) * (ends[-1] // _NORM_BLOCK + 1))
    total = _sum_squares()(
        len(ends), thread_count(threads), _NORM_BLOCK, *(t.buffer_info()[0] for t in tables)
    )
    return math.sqrt(total)


def _compile(key: KernelKey) -> Program:
    kernel = build_kernel(key)
    source = Printer(kernel).source()
    if source not in _functions:
        # An fp8 kernel is short of registers as it is, and reordering costs it up to 10% on Zen 5.
        has_fp8 = any(value_of(node).dtype == torch.float8_e4m3fn for node in kernel.operand_nodes)
        function = load_library(source, reorder=not has_fp8).step
        function.argtypes = (ctypes.c_int64, ctypes.c_int, *[ctypes.c_void_p] * 6)
        function.restype = None
        _functions[source] = function
    return Program(kernel, _functions[source])


@functools.cache
def _sum_squares() -> Callable[..., float]:
    function = load_library(with_runtime("norm.h", 8)).sum_squares
    function.argtypes = (ctypes.c_int64, ctypes.c_int, ctypes.c_int64, *[ctypes.c_void_p] * 4)
    function.restype = ctypes.c_double
    return function
