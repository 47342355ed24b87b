"""The multi-tensor node that stands for a group of equal chains."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule


class MultiTensorUpdate(torch.nn.Module):
    """Runs `chain(*scalars, *operands)` on each row. Targets replace it; alone it runs eagerly."""

    _is_impure = True  # FX would otherwise drop the node, since nothing reads its result.

    def __init__(
        self, chain: GraphModule, signature: str, writes: tuple[int, ...], reduces: bool = False
    ) -> None:
        super().__init__()
        self.chain = chain
        self.signature = signature
        self.writes = writes
        # Whether the chain reduces over its tensors, so that it has to be split into stages.
        self.reduces = reduces

    @torch.no_grad()
    def forward(self, scalars: Sequence[Sequence[Any]], rows: Sequence[Sequence[torch.Tensor]]) -> None:
        for row_scalars, row in zip(scalars, rows, strict=True):
            self.chain(*row_scalars, *row)
