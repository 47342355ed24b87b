"""Finds rows that cannot be updated side by side because they share memory."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import torch

from compiled_optim.ir.spans import Span, overlapping
from compiled_optim.step.batch import Batch

# A tensor whose storage was freed has its offset for an address. Most real addresses are far above this.
_LARGEST_OFFSET = 1 << 40


class OverlapCheck:
    """Remembers the last addresses that were clear, since they seldom change between steps."""

    def __init__(self) -> None:
        self._clear: list[object] = []

    def shared(self, batches: Sequence[Batch]) -> set[int]:
        """The `id` of the first tensor in each row that shares written memory."""
        batches = [batch for batch in batches if batch.device.type != "meta"]
        seen: list[object] = [(b.addresses, b.extents, b.key.writes) for b in batches]
        if seen == self._clear:
            return set()
        found: set[int] = set()
        for device in {batch.device for batch in batches}:
            found |= _shared_on_device([batch for batch in batches if batch.device == device])
        if not found:
            self._clear = seen
        return found


def _shared_on_device(batches: list[Batch]) -> set[int]:
    starts = sorted([address for batch in batches for address in batch.addresses])
    if starts[0] < _LARGEST_OFFSET:
        for batch in batches:
            refuse_freed(chain.from_iterable(batch.columns), batch.addresses)
    ends = sorted([end for batch in batches for end in _ends(batch)])
    if all(map(operator.le, ends, starts[1:])):
        return set()
    spans = []
    for batch in batches:
        for index, (start, end) in enumerate(zip(batch.addresses, _ends(batch), strict=True)):
            column, row = divmod(index, len(batch.sizes))
            spans.append(Span(start, end, column in batch.key.writes, id(batch.columns[0][row])))
    return set(overlapping(spans))


def _ends(batch: Batch) -> Iterator[int]:
    return map(operator.add, batch.addresses, chain.from_iterable(zip(*batch.extents, strict=True)))


def refuse_freed(tensors: Iterable[torch.Tensor], addresses: Iterable[int]) -> None:
    for tensor, address in zip(tensors, addresses, strict=True):
        if (
            address < _LARGEST_OFFSET
            and address == tensor.storage_offset() * tensor.element_size()
            and tensor.numel()
        ):
            shape = tuple(tensor.shape)
            raise RuntimeError(f"The storage of a parameter, gradient or state of shape {shape} was freed")
