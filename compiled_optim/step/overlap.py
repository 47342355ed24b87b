"""Finds rows that cannot be updated side by side because they share memory."""

import operator
from collections.abc import Iterator
from itertools import chain

from compiled_optim.ir.layout import LARGEST_OFFSET, refuse_freed
from compiled_optim.ir.spans import Span, overlapping
from compiled_optim.targets.base import Bucket

# For each row of each bucket, the bytes that each of its tensors spans.
ByteSpans = dict[Bucket, list[tuple[int, ...]]]


class OverlapCheck:
    """Finds overlapping rows. It caches the last addresses without overlap, since they seldom change."""

    def __init__(self) -> None:
        self._clear: list[object] = []

    def shared(self, byte_spans: ByteSpans, with_grads: bool) -> set[int]:
        """The `id` of the first tensor in each row that shares written memory."""
        buckets = [bucket for bucket in byte_spans if bucket.device.type != "meta"]
        seen: list[object] = [(b.addresses, byte_spans[b], b.key.writes, with_grads) for b in buckets]
        if seen == self._clear:
            return set()
        found: set[int] = set()
        for device in {bucket.device for bucket in buckets}:
            found |= _shared_on_device(
                [bucket for bucket in buckets if bucket.device == device], byte_spans, with_grads
            )
        if not found:
            self._clear = seen
        return found


def _shared_on_device(buckets: list[Bucket], byte_spans: ByteSpans, with_grads: bool) -> set[int]:
    def ends_of(bucket: Bucket) -> Iterator[int]:
        return map(operator.add, bucket.addresses, chain.from_iterable(zip(*byte_spans[bucket], strict=True)))

    starts = sorted([address for bucket in buckets for address in bucket.addresses])
    if starts[0] < LARGEST_OFFSET:
        for bucket in buckets:
            refuse_freed(chain.from_iterable(bucket.columns), bucket.addresses)
    ends = sorted([end for bucket in buckets for end in ends_of(bucket)])
    if all(map(operator.le, ends, starts[1:])):
        return set()
    spans = []
    for bucket in buckets:
        for index, (start, end) in enumerate(zip(bucket.addresses, ends_of(bucket), strict=True)):
            column, row = divmod(index, len(bucket.sizes))
            if with_grads or column != 1:
                spans.append(Span(start, end, column in bucket.key.writes, id(bucket.columns[0][row])))
    return set(overlapping(spans))
