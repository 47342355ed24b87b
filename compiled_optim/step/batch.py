"""Rows as the user keeps them, before they are made fit for a target."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from compiled_optim.kernel.update import Update
from compiled_optim.step.layout import stage
from compiled_optim.targets.target import Bucket

WriteBack = list[tuple[torch.Tensor, torch.Tensor]]


class Kind(NamedTuple):
    update: Update
    device: torch.device
    uniform: bool


@dataclass(eq=False)
class Batch(Bucket):
    uniform: bool = True
    # The bytes that each tensor spans, row after row.
    extents: list[int] = field(default_factory=list)

    def staged(self) -> tuple[Bucket, WriteBack]:
        if self.uniform:
            return self, []
        bucket, write_back = Bucket(self.update, self.device, scalars=self.scalars), []
        for row in self.rows:
            uniform_row, pairs = stage(row, self.update.writes)
            bucket.rows.append(uniform_row)
            bucket.sizes.append(uniform_row[0].numel())
            write_back += pairs
        return bucket, write_back
