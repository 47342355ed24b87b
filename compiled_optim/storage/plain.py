"""Values kept in their own dtype: widened on load, rounded once on store."""

from collections.abc import Sequence

import torch
from torch import Tensor


def load(stored: Sequence[Tensor]) -> list[Tensor]:
    dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in stored) else torch.float32
    return [tensor.to(dtype) for tensor in stored]


def store(stored: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(stored, values, strict=True):
        tensor.copy_(value)
