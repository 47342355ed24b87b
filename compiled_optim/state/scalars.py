"""State that is one number per parameter, such as `step`: read before a step, and written after it."""

import ctypes
import numbers
import sys
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir.kernel import Scalar
from compiled_optim.ir.layout import LARGEST_OFFSET, refuse_freed

_CELLS: dict[torch.dtype, Any] = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}


def cell_type(number: Tensor) -> Any:
    """The ctypes type for reading a one-element CPU tensor at its address, or None if there is none."""
    reachable = type(number) is Tensor and number.is_cpu and not number.is_neg() and number.data_ptr()
    return _CELLS.get(number.dtype) if reachable else None


def host_value(tensor: Tensor) -> float:
    """The value of a one-element tensor that is already in the host's memory."""
    cell = cell_type(tensor)
    return cell.from_address(tensor.data_ptr()).value if cell else float(tensor.item())


def from_numpy(value: Any) -> Any:
    """A numpy array or scalar as a tensor, and any other value as it is."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, (numpy.ndarray, numpy.generic)):
        return value
    return torch.as_tensor(value, device="cpu")


def as_scalar(name: str, value: Any) -> Scalar:
    if isinstance(value, (float, int, numbers.Real)):
        return float(value)
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        if value.is_cpu:
            return host_value(value)
        return value.reshape(()) if value.dim() else value
    if (tensor := from_numpy(value)) is not value:
        return as_scalar(name, tensor)
    raise TypeError(f"{name} must be one real number, but is {value!r}")


def as_scalars(values: dict[str, Any]) -> dict[str, Scalar]:
    """Hyperparameters as floats. Those on a device stay there."""
    return {name: value if type(value) is float else as_scalar(name, value) for name, value in values.items()}


class ScalarState:
    """One key of scalar state for many parameters.

    On the host it is read and written by address, since a torch op on each costs more than a small update.
    """

    def __init__(self, tensors: list[Tensor], cell_types: set[Any]) -> None:
        self._tensors = tensors
        self._cell = next(iter(cell_types)) if len(cell_types) == 1 else None
        self.values: Sequence[Scalar]
        if self._cell is not None:
            self._addresses = array("Q", list(map(Tensor.data_ptr, tensors)))
            if min(self._addresses) < LARGEST_OFFSET:
                refuse_freed(tensors, self._addresses)
            self.values = array("d", [cell.value for cell in map(self._cell.from_address, self._addresses)])
        else:
            self.values = [tensor.reshape(()) if tensor.dim() else tensor for tensor in tensors]

    def vector(self, device: torch.device) -> Tensor:
        if self._cell is not None:
            return torch.tensor(self.values, dtype=torch.float64, device=device)
        stacked = torch.stack([value.to(device) for value in self.values])  # type: ignore[union-attr]
        return stacked.to(device, torch.float64)  # Unless the device is named, an NPU gives fp32.

    def write(self, vector: Tensor) -> None:
        if self._cell is None:
            torch._foreach_copy_(self.values, vector.unbind())  # type: ignore[arg-type]
        else:
            for address, value in zip(self._addresses, vector.tolist(), strict=True):
                self._cell.from_address(address).value = value

    def advance_to(self, vector: Tensor, skip: Tensor | None) -> None:
        """Write the next values, unless `skip` is 1."""
        if skip is not None and self._cell is None:
            self.write(torch.where(skip.to(vector.device) != 0, self.vector(vector.device), vector))
        elif skip is None or not host_value(skip):
            self.write(vector)

    def count_step(self, skip: Tensor | None) -> None:
        if self._cell is None:
            taken: Any = 1 if skip is None else [(1 - skip).to(self._tensors[0])] * len(self._tensors)
            torch._foreach_add_(self._tensors, taken)
        elif skip is None or not host_value(skip):
            for cell, taken in zip(map(self._cell.from_address, self._addresses), self.values, strict=True):
                cell.value = taken + 1
