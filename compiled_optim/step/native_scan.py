"""The `cpu` target's short cut for an ordinary step: all checks in one native pass.

In Python the checks cost about 3 microseconds per tensor, which is more than updating a small one.
"""

import collections
import ctypes
import functools
import os
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import resources
from pathlib import Path

import torch

from compiled_optim.ir.kernel import KernelKey
from compiled_optim.ir.ops import FLOATS
from compiled_optim.rules.rule import Group
from compiled_optim.state.scalars import as_scalar, host_value
from compiled_optim.state.scheme import StateSpec
from compiled_optim.state.spec import OptimizerSpec
from compiled_optim.step.formula import scheme_update
from compiled_optim.step.report import BucketReport
from compiled_optim.step.scaling import GradScaling
from compiled_optim.storage.storage import MASTER
from compiled_optim.targets.base import TargetError
from compiled_optim.targets.cpu import target as cpu
from compiled_optim.targets.cpu.build import load_library

_CPU = torch.device("cpu")
_constants: list[object] = [None, "grad", dict, torch.Tensor, torch.nn.Parameter]


class _Run(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("group", "dtypes", "rows", "elements")),
        ("taken", ctypes.c_double),
        ("ends", ctypes.c_void_p),
        ("addresses", ctypes.c_void_p),
    )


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
    header = object.__basicsize__
    words = (ctypes.c_void_p * 2).from_address(id(sample) + header - ctypes.sizeof(ctypes.c_void_p))
    if list(words) != [id(torch.Tensor), sample._cdata]:
        return "this torch lays its tensors out in an unknown way"
    home = Path(torch.__file__).parent
    flags = (
        *("-std=c++20", "-O1", f"-I{home / 'include'}", f"-L{home / 'lib'}", "-lc10"),
        f"-DOBJECT_HEADER={header}",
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
    return library


def try_step(
    library: ctypes.CDLL, optimizer: torch.optim.Optimizer, spec: OptimizerSpec, gate: GradScaling
) -> list[BucketReport] | None:
    """Take the step and report it, or return None having changed nothing."""
    if type(optimizer.state) not in (dict, collections.defaultdict) or spec.grad_name != "grad":
        return None
    groups = [group for group in optimizer.param_groups if group["params"]]
    params = [list(group["params"]) for group in groups]
    schemes = [spec.scheme(group, own[0].dtype) for group, own in zip(groups, params, strict=True)]
    for scheme, own in zip(schemes, params, strict=True):
        has_stale_master = scheme.storage.master is None and MASTER in optimizer.state.get(own[0], ())
        if has_stale_master or len(scheme.row_scalars) > 1:
            return None
    keys, counted = [list(s.keys) for s in schemes], [s.counted or None for s in schemes]
    runs = ctypes.POINTER(_Run)()
    try:
        count = library.scan(params, keys, optimizer.state, counted, ctypes.byref(runs))
        return None if count < 0 else _step(library, runs[:count], spec, schemes, groups, gate)
    finally:
        library.release()


def _step(
    library: ctypes.CDLL,
    runs: list[_Run],
    spec: OptimizerSpec,
    schemes: list[StateSpec],
    groups: list[Group],
    gate: GradScaling,
) -> list[BucketReport] | None:
    calls = []
    totals: dict[KernelKey, tuple[int, int]] = {}
    for run in runs:
        group, scheme = groups[run.group], schemes[run.group]
        dtypes = tuple(
            [FLOATS[run.dtypes >> 2 * column & 3] for column in range(2 + len(scheme.storage.keys))]
        )
        if dtypes[0] != group["params"][0].dtype and spec.scheme(group, dtypes[0]) != scheme:
            return None
        shared = gate.scalars(scheme.rule, group)
        update = scheme_update(scheme, tuple(shared), dtypes)
        # Only a plan compiles, so a known program also shows that the state needs no conversion.
        if (program := cpu.PROGRAMS.get(update)) is None:
            return None
        taken = as_scalar("step", group.get("step", 0)) if spec.counts_by_group else run.taken
        calls.append(program.bind(run.rows, run.ends, run.addresses, [(*shared.values(), taken)]))
        tensors, elements = totals.get(update, (0, 0))
        totals[update] = (tensors + run.rows, elements + run.elements)
    for call in calls:
        call()
    library.commit(gate.skip is None or not host_value(gate.skip))
    return [
        BucketReport(u, _CPU, "cpu", *total, False, cpu.PROGRAMS[u].kernel) for u, total in totals.items()
    ]
