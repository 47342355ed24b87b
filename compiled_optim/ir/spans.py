"""Byte ranges of tensors. Rows may be updated in any order only if no written range meets another."""

from collections.abc import Iterable
from typing import Generic, TypeVar

import torch
from typing_extensions import NamedTuple

Owner = TypeVar("Owner")


class Span(NamedTuple, Generic[Owner]):
    start: float
    end: float
    written: bool
    owner: Owner


def byte_span(tensor: torch.Tensor) -> int:
    """Bytes from a tensor's first element to the end of its last."""
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def overlapping(spans: Iterable[Span[Owner]]) -> list[Owner]:
    """The owners in each run of overlapping spans of which at least one is written."""
    runs: list[list[Span[Owner]]] = []
    reach = -1.0
    for span in sorted((s for s in spans if s.end > s.start), key=lambda s: s.start):
        if span.start >= reach:
            runs.append([])
        runs[-1].append(span)
        reach = max(reach, span.end)
    return [s.owner for run in runs if len(run) > 1 and any(s.written for s in run) for s in run]
