"""New scales for a batch, from a first pass that finds each tensor's largest new value and writes nothing."""

import torch
from torch import Tensor

from compiled_optim.state.scalars import ScalarState
from compiled_optim.step.formula import unless_skipped
from compiled_optim.storage.storage import Storage
from compiled_optim.targets.base import Bucket


class Rescaling:
    def __init__(self, storage: Storage, skip: Tensor | None) -> None:
        self._formats, self._skip = list(storage.scaled.values()), skip
        # For each scaled key, each row's scale.
        self.columns: list[list[Tensor]] = [[] for _ in self._formats]
        self._writes: list[tuple[ScalarState, Tensor]] = []

    def feed(self, bucket: Bucket, amax: Tensor) -> None:
        """Add each row's new scales to its scalars. `amax` has a column for each scaled key."""
        for kept, column, amax in zip(self._formats, self.columns, amax.unbind(1), strict=True):
            old, new = ScalarState.of(column), kept.scale_for(amax)
            if self._skip is not None:
                new = unless_skipped(self._skip, old.vector(amax.device).to(torch.float32), new)
            self._writes.append((old, new))
        by_row = zip(*(new.tolist() if new.is_cpu else new.unbind() for _, new in self._writes), strict=True)
        bucket.scalar_sets = [
            bucket.scalar_sets[index] + scales
            for index, scales in zip(bucket.set_of_row, by_row, strict=True)
        ]
        bucket.set_of_row = list(range(len(bucket.sizes)))

    def commit(self) -> None:
        for numbers, new in self._writes:
            numbers.write(new)
