"""The global L2 norm of dense CPU tensors, summed in fp64 so that it is finite exactly when they all are."""

import ctypes
import functools
import math
from array import array
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch

from compiled_optim.ir.ops import FLOATS
from compiled_optim.targets.cpu.build import load_library
from compiled_optim.targets.cpu.source import with_runtime
from compiled_optim.targets.cpu.target import thread_count

_BLOCK = 1 << 18


@functools.cache
def load() -> Callable[..., float]:
    function = load_library(with_runtime("norm.h", 8)).sum_squares
    function.argtypes = (ctypes.c_int64, ctypes.c_int, ctypes.c_int64, *[ctypes.c_void_p] * 4)
    function.restype = ctypes.c_double
    return function


def norm(tensors: Sequence[torch.Tensor], addresses: list[int]) -> float:
    ends = array("q", list(accumulate(map(torch.Tensor.numel, tensors))))
    dtypes = array("q", [FLOATS.index(tensor.dtype) for tensor in tensors])
    tables = (ends, array("Q", addresses), dtypes, array("d", [0.0]) * (ends[-1] // _BLOCK + 1))
    return math.sqrt(load()(len(ends), thread_count(), _BLOCK, *(t.buffer_info()[0] for t in tables)))
