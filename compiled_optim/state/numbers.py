"""Step counts: read before a step, advanced after it."""

import ctypes
from array import array
from collections.abc import Sequence
from typing import Any

import torch

from compiled_optim.kernel.update import Scalar

_CELLS: dict[torch.dtype, Any] = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}


def cell_type(count: torch.Tensor) -> Any:
    """The C type through which a count can be reached at its address, or None."""
    reachable = type(count) is torch.Tensor and count.is_cpu and not count.is_neg() and count.data_ptr()
    return _CELLS.get(count.dtype) if reachable else None


def host_value(tensor: torch.Tensor) -> float:
    """The value of a one-element tensor that is already in the host's memory."""
    cell = cell_type(tensor)
    return cell.from_address(tensor.data_ptr()).value if cell else float(tensor.item())


class Counts:
    """On the host, counts are reached by address: a torch op on each costs more than a small update."""

    def __init__(self, tensors: list[torch.Tensor], cell_types: set[Any]) -> None:
        self._tensors = tensors
        self._cell = next(iter(cell_types)) if len(cell_types) == 1 else None
        self.taken: Sequence[Scalar] = tensors
        if self._cell is not None:
            self._addresses = array("Q", list(map(torch.Tensor.data_ptr, tensors)))
            self._values = array("d", [cell.value for cell in map(self._cell.from_address, self._addresses)])
            self.taken = self._values

    def advance(self, skip: torch.Tensor | None) -> None:
        if self._cell is None:
            taken: Any = 1 if skip is None else [(1 - skip).to(self._tensors[0])] * len(self._tensors)
            torch._foreach_add_(self._tensors, taken)
        elif skip is None or not host_value(skip):
            for cell, taken in zip(map(self._cell.from_address, self._addresses), self._values, strict=True):
                cell.value = taken + 1
