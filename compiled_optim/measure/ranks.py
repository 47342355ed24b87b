"""The ranks that run a benchmark together. All decide from reduced figures, so none is left waiting."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist

from compiled_optim.state.spread import Axis, device_along, ranks_along, reduced


class Ranks:
    def __init__(self, axes: Iterable[Axis] = ()) -> None:
        # Two axes over the same ranks, such as a mesh and its group, count once.
        self.axes = list({tuple(ranks_along(axis)): axis for axis in axes if axis is not None}.values())

    @property
    def is_first(self) -> bool:
        return all(min(ranks_along(axis)) == dist.get_rank() for axis in self.axes)

    def max(self, *values: float) -> list[float]:
        return self._reduced(values, "max")

    def sum(self, *values: float) -> list[float]:
        return self._reduced(values, "sum")

    def wait(self) -> None:
        self.max(0)

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """A context that raises on all ranks if its block raises on one.

        The block must have no collective.
        """
        try:
            yield
        except Exception:
            self.max(1)
            raise
        if self.max(0) != [0]:
            raise RuntimeError("benchmark has failed on another rank, whose error gives the cause")

    def _reduced(self, values: tuple[float, ...], op: str) -> list[float]:
        if not self.axes:
            return list(values)
        # Not every device can reduce fp64.
        dtype = (
            torch.float64 if all(device_along(axis).type == "cpu" for axis in self.axes) else torch.float32
        )
        return reduced(torch.tensor(values, dtype=dtype), op, self.axes).tolist()


ALONE = Ranks()
