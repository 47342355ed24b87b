"""A faster way to the `Plan` of an ordinary step: all checks in one native pass.

In Python the checks cost about 3 microseconds per tensor, which is more than updating a small one.
"""

import collections
import ctypes
import functools
import os
from array import array
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import resources
from pathlib import Path
from typing import Any

import torch

from compiled_optim._torch.dynamo import is_being_traced
from compiled_optim._torch.tensors import impl_offset, version_of
from compiled_optim.ir.layout import PLAIN
from compiled_optim.ir.ops import FLOATS
from compiled_optim.state.scalars import as_scalar, as_scalars, host_value
from compiled_optim.state.spec import OptimizerSpec
from compiled_optim.step.execute import Executor
from compiled_optim.step.formula import kernel_key
from compiled_optim.step.plan import Plan
from compiled_optim.step.scaling import GradScaling
from compiled_optim.storage.storage import MASTER
from compiled_optim.targets.base import Bucket, TargetError, is_disabled
from compiled_optim.targets.cpu.build import load_library

# Above this many elements per tensor, checks in Python are under 2% of a step: not worth building the scan.
_LARGE = 1 << 18
_CPU = torch.device("cpu")
_constants: list[object] = [None, "grad", dict, torch.Tensor, torch.nn.Parameter]


class _Run(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("group", "dtypes", "rows")),
        ("taken", ctypes.c_double),
        *((name, ctypes.c_void_p) for name in ("sizes", "ends", "addresses")),
    )


_Runs = ctypes.POINTER(_Run)


def loading() -> "Future[ctypes.CDLL | str]":
    """The library, or why there is none. It is built on another core while the first kernel is traced."""
    return _loading_in(os.getpid())  # A forked child lacks the thread that would finish its parent's build.


@functools.cache
def _loading_in(process: int) -> "Future[ctypes.CDLL | str]":
    pool = ThreadPoolExecutor(1)
    future = pool.submit(_load)
    pool.shutdown(wait=False)
    return future


def _load() -> ctypes.CDLL | str:
    sample = torch.empty(1, device="cpu")  # On a new thread, so none of the caller's modes apply.
    if (offset := impl_offset(sample)) is None:
        return "this torch lays its tensors out in an unknown way"
    # A conda build keeps its libraries and headers outside the package, and links only the libraries.
    home = (Path(torch.__file__).parent / "lib" / "libc10.so").resolve().parents[1]
    flags = (
        *("-std=c++20", "-O1", f"-I{home / 'include'}", f"-L{home / 'lib'}", "-lc10"),
        *(f"-DOBJECT_HEADER={object.__basicsize__}", f"-DIMPL_OFFSET={offset}"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    )
    source = resources.files(__package__).joinpath("native_scan.cpp").read_text(encoding="utf-8")
    try:
        # The version is there for the cache's key.
        library = load_library(
            f"// {torch.__version__} {torch.version.git_version}\n{source}", flags, ctypes.PyDLL
        )
    except TargetError as error:
        return str(error)
    objects = [ctypes.py_object] * 4
    library.scan.argtypes = (*objects, ctypes.c_void_p)
    library.scan.restype = ctypes.c_int64
    _constants.append(sample)
    library.initialise(ctypes.py_object(_constants))
    return library if _passes_trial(library) else "the native checks misread this torch's tensors"


def _passes_trial(library: ctypes.CDLL) -> bool:
    """Scan and commit a step whose answers are known. A weight with gaps must then be declined."""
    memory, count = torch.zeros(8, dtype=torch.float64), torch.tensor(7.0, dtype=torch.float32)
    weight, average = memory[2:5], torch.zeros(3, dtype=torch.bfloat16)
    weight.grad, runs = torch.zeros_like(weight), _Runs()
    arguments = [[weight]], [["average", "step"]], {weight: {"average": average, "step": count}}, [True]
    row = weight, weight.grad, average
    versions = list(map(version_of, row))
    try:
        if library.scan(*arguments, ctypes.byref(runs)) != 1:
            return False
        run = runs[0]
        found = run.rows, run.taken, *_table("q", run.sizes, 1), *_table("Q", run.addresses, len(row))
        dtypes = [FLOATS[run.dtypes >> 2 * column & 3] for column in range(len(row))]
        if found != (1, 7, 3, *(t.data_ptr() for t in row)) or dtypes != [t.dtype for t in row]:
            return False
        library.commit(True)
        writes = [version_of(tensor) - before for tensor, before in zip(row, versions, strict=True)]
        weight.data = memory[:6:2]
        return count.item() == 8 and writes == [1, 0, 1] and library.scan(*arguments, ctypes.byref(runs)) < 0
    finally:
        library.release()


class NativeScan:
    def __init__(self) -> None:
        self._library: ctypes.CDLL | None = None
        self._is_loading = False
        self._considered: set[Executor] = set()

    def prepare(
        self, optimizer: Any, spec: OptimizerSpec, scaling: GradScaling, executor: Executor
    ) -> Plan | None:
        """The step's plan, or None if anything is unusual. Either way, `release` must follow."""
        if (
            is_disabled()
            or is_being_traced()
            or (self._library is None and not self._load(optimizer, executor))
        ):
            return None
        if not executor.addressable or spec.grad_name != "grad":
            return None
        if type(optimizer.state) not in (dict, collections.defaultdict):
            return None
        groups = [group for group in optimizer.param_groups if group["params"]]
        params = [list(group["params"]) for group in groups]
        specs = [spec.state_spec(group, own[0].dtype) for group, own in zip(groups, params, strict=True)]
        for kept, own in zip(specs, params, strict=True):
            has_stale_master = kept.storage.master is None and MASTER in optimizer.state.get(own[0], ())
            if has_stale_master or len(kept.row_scalars) > 1:
                return None
        library: Any = self._library
        keys, counted, runs = [list(s.keys) for s in specs], [s.counted or None for s in specs], _Runs()
        if (count := library.scan(params, keys, optimizer.state, counted, ctypes.byref(runs))) < 0:
            return None

        plan = Plan(scaling, counts=[lambda skip: library.commit(skip is None or not host_value(skip))])
        for run in runs[:count]:
            group, kept, rows = groups[run.group], specs[run.group], run.rows
            dtypes = tuple(
                [FLOATS[run.dtypes >> 2 * column & 3] for column in range(2 + len(kept.storage.keys))]
            )
            if dtypes[0] != params[run.group][0].dtype and spec.state_spec(group, dtypes[0]) != kept:
                return None
            scalars = as_scalars({**kept.rule.scalars(group), **scaling.scalars})
            key = kernel_key(kept, tuple(scalars), dtypes)
            # A kernel that has run before also shows that the state needs no conversion.
            if (key, _CPU) not in executor.addressable:
                return None
            taken = spec.counter.steps_taken(group)
            values = *scalars.values(), run.taken if taken is None else as_scalar("step", taken)
            bucket = Bucket(
                key, _CPU, [], _table("q", run.sizes, rows), [values], array("i", bytes(4 * rows))
            )
            bucket.ends, bucket.addresses = (
                _table("q", run.ends, rows),
                _table("Q", run.addresses, rows * len(dtypes)),
            )
            plan.buckets.append(bucket)
        return plan

    def release(self) -> None:
        """Let go of the tensors that the last scan saw."""
        if self._library is not None:
            self._library.release()

    def _load(self, optimizer: Any, executor: Executor) -> bool:
        """One step starts the build, if it is worth it, and a later one waits for it."""
        if executor not in self._considered:
            self._considered.add(executor)
            params = [param for group in optimizer.param_groups for param in group["params"]]
            fit = (
                all(type(p) in PLAIN and p.is_cpu for p in params)
                and executor.target_for(_CPU).takes_addresses
            )
            if fit and sum(p.numel() for p in params) < _LARGE * len(params):
                self._is_loading = bool(loading())
        elif self._is_loading and executor.addressable:
            if isinstance(result := loading().result(), str):
                executor.note(f"compiled, but tensors are checked more slowly in Python: {result}")
            else:
                self._library = result
            self._is_loading = False
        return self._library is not None


def _table(code: str, address: int, count: int) -> "array[int]":
    return array(code, ctypes.string_at(address, 8 * count))
