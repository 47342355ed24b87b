"""What a target is given and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Protocol

import torch

from compiled_optim.kernel.update import Kernel, Row, Scalar, Update


class TargetError(RuntimeError):
    """A target cannot run an update here. Nothing has been written."""


class FallbackWarning(UserWarning):
    """A step runs more slowly than was asked for. Its result is still right."""


@dataclass(eq=False)
class Bucket:
    """Rows of one kind on one device, with each row's scalars and number of elements.

    By the time a target sees it, a row's tensors are not empty, have the update's dtypes, fill their
    memory without gaps in the same order, and share no written memory with any other tensor.
    """

    update: Update
    device: torch.device
    rows: list[Row] = field(default_factory=list)
    scalars: list[tuple[Scalar, ...]] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)

    @cached_property
    def addresses(self) -> list[int]:
        """Row after row."""
        return list(map(torch.Tensor.data_ptr, chain.from_iterable(self.rows)))


@dataclass
class Launch:
    """A bucket's update, compiled and ready. Only `run` writes."""

    run: Callable[[], None]
    kernel: Kernel | None = None
    compilations: int = 0


class Target(Protocol):
    def __call__(self, bucket: Bucket) -> Launch: ...


def flat(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """A bucket's tensor as a 1-D view in memory order."""
    return tensor.as_strided((size,), (1,))


def scalar_tensor(value: Scalar) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.to(torch.float64)
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")
