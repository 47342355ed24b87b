"""Rows as the user keeps them, before they are made fit for a target."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from compiled_optim.kernel.update import Update
from compiled_optim.state.layout import stage
from compiled_optim.step.rescaling import Rescaling
from compiled_optim.targets.target import Bucket

WriteBack = list[tuple[torch.Tensor, torch.Tensor]]


class Kind(NamedTuple):
    update: Update
    device: torch.device
    uniform: bool


@dataclass(eq=False)
class Batch(Bucket):
    uniform: bool = True
    # For each row, the bytes that each of its tensors spans.
    extents: list[tuple[int, ...]] = field(default_factory=list)
    rescaling: Rescaling | None = None

    @classmethod
    def of(cls, kind: Kind) -> "Batch":
        return cls(kind.update, kind.device, [[] for _ in kind.update.dtypes], uniform=kind.uniform)

    def staged(self) -> tuple[Bucket, WriteBack]:
        if self.uniform:
            return self, []
        rows, write_backs = zip(*(stage(row, self.update.writes) for row in self.rows), strict=True)
        columns = [list(column) for column in zip(*rows, strict=True)]
        sizes = [tensor.numel() for tensor in columns[0]]
        bucket = Bucket(self.update, self.device, columns, sizes, self.scalar_sets, self.set_of_row)
        return bucket, [pair for pairs in write_backs for pair in pairs]
