"""What a target is given and what it returns."""

import os
import textwrap
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch

from compiled_optim.ir.kernel import Kernel, KernelKey, Row, Scalar


class TargetError(RuntimeError):
    """A target cannot run an update here. Nothing has been written."""


class FallbackWarning(UserWarning):
    """A step runs more slowly than was asked for. Its result is still right."""


@dataclass(eq=False)
class Bucket:
    """Rows of one kind on one device, kept as a column per operand.

    By the time a target sees it, a row's tensors are not empty, have the update's dtypes, fill their
    memory without gaps in the same order, and share no written memory with any other tensor.
    """

    key: KernelKey
    device: torch.device
    columns: list[list[torch.Tensor]]
    sizes: list[int] = field(default_factory=list)
    # Rows of one group with equal step counts share a set of scalars.
    scalar_sets: list[tuple[Scalar, ...]] = field(default_factory=list)
    set_of_row: list[int] = field(default_factory=list)

    @property
    def rows(self) -> Iterator[Row]:
        return zip(*self.columns, strict=True)

    @cached_property
    def addresses(self) -> "array[int]":
        """Column after column."""
        addresses = array("Q")
        for column in self.columns:
            addresses.fromlist(list(map(torch.Tensor.data_ptr, column)))
        return addresses

    def by_scalars(self) -> list[tuple[list[torch.Tensor], list[Row]]]:
        """Each set of scalars, as fp64 0-d tensors, with its rows."""
        rows: dict[int, list[Row]] = {}
        for index, row in zip(self.set_of_row, self.rows, strict=True):
            rows.setdefault(index, []).append(row)
        return [(self.scalar_tensors(index), rows[index]) for index in rows]

    def scalar_tensors(self, index: int) -> list[torch.Tensor]:
        return [_as_tensor(value, self.device) for value in self.scalar_sets[index]]


@dataclass
class Launch:
    """A bucket's update, compiled and ready. Only `run` writes. It returns any amax, a row per row."""

    run: Callable[[], Any]
    kernel: Kernel | None = None
    compilations: int = 0


class Target(Protocol):
    def __call__(self, bucket: Bucket) -> Launch: ...


def is_disabled() -> bool:
    return os.environ.get("COMPILED_OPTIM_DISABLE", "").lower() not in ("", "0", "false", "no", "off")


def summary(error: Exception) -> str:
    """A compiler's error in one line."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 300)


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """A bucket's tensor as a 1-D view in memory order."""
    return tensor if tensor.stride() == (1,) else tensor.as_strided((tensor.numel(),), (1,))


def _as_tensor(value: Scalar, device: torch.device) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.to(device, torch.float64)
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")
