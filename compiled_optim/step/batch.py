"""Rows as the user keeps them, before they are made fit for a target."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from compiled_optim.ir.kernel import KernelKey
from compiled_optim.ir.layout import stage
from compiled_optim.step.rescaling import Rescaling
from compiled_optim.targets.base import Bucket

WriteBack = list[tuple[torch.Tensor, torch.Tensor]]


class Kind(NamedTuple):
    update: KernelKey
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
        rows, write_backs = zip(*(stage(row, self.key.writes) for row in self.rows), strict=True)
        columns = [list(column) for column in zip(*rows, strict=True)]
        sizes = [tensor.numel() for tensor in columns[0]]
        bucket = Bucket(self.key, self.device, columns, sizes, self.scalar_sets, self.set_of_row)
        return bucket, [pair for pairs in write_backs for pair in pairs]
