"""The `cpu` target: one generated C++ loop per kind, over a table of pointers."""

import ctypes
from array import array
from collections.abc import Callable
from itertools import accumulate, chain

import torch

from compiled_optim.kernel.update import Kernel, Update
from compiled_optim.passes.build_kernel import build_kernel
from compiled_optim.targets.cpp_build import load_library
from compiled_optim.targets.cpp_source import print_kernel
from compiled_optim.targets.target import Bucket, Launch, TargetError

_programs: dict[Update, tuple[Kernel, Callable[..., None]]] = {}
# Updates that were spelled differently can still print the same code.
_functions: dict[str, Callable[..., None]] = {}


def prepare(bucket: Bucket) -> Launch:
    if bucket.device.type != "cpu":
        raise TargetError(f"the cpu target cannot reach tensors on {bucket.device}")
    update, known = bucket.update, len(_functions)
    kernel, function = _programs.get(update) or _programs.setdefault(update, _compile(update))
    tables = (
        array("q", accumulate(bucket.sizes)),
        array("Q", bucket.addresses),
        array("q", (len(update.dtypes), *kernel.operands)),
        array("d", list(chain.from_iterable(bucket.scalars))),  # type: ignore[type-var]
        array("q", (update.scalar_count, *kernel.scalars)),
    )

    def run() -> None:
        function(len(bucket.rows), torch.get_num_threads(), *(table.buffer_info()[0] for table in tables))

    return Launch(run, kernel, len(_functions) - known)


def _compile(update: Update) -> tuple[Kernel, Callable[..., None]]:
    kernel = build_kernel(update)
    source = print_kernel(kernel)
    if source not in _functions:
        function = load_library(source).step
        function.argtypes = (ctypes.c_int64, ctypes.c_int, *[ctypes.c_void_p] * 5)
        function.restype = None
        _functions[source] = function
    return kernel, _functions[source]
