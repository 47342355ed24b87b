"""Which nodes name the same tensor, and which tensors share memory."""

import operator
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from compiled_optim._torch.tensors import has_storage
from compiled_optim._torch.tracing import tree_leaves
from compiled_optim.ir.spans import Span, byte_span, overlapping
from compiled_optim.passes.analysis.nodes import Elementwise, value_of


class Region(NamedTuple):
    storage: StorageWeakRef
    start: float
    end: float


# A cache: every pass asks many times for each node, and fake tensors are slow.
_known: WeakKeyDictionary[Node, tuple[Any, list[Region]]] = WeakKeyDictionary()


def regions(node: Node) -> list[Region]:
    """The bytes behind a node's tensors; the whole storage where shapes are symbolic."""
    value, known = value_of(node), _known.get(node)
    if known is None or known[0] is not value:
        known = _known[node] = value, _regions_of(value)
    return known[1]


def _regions_of(value: Any) -> list[Region]:
    found = []
    for tensor in [value] if isinstance(value, torch.Tensor) else tree_leaves(value):
        if isinstance(tensor, torch.Tensor) and has_storage(tensor):
            storage = StorageWeakRef(tensor.untyped_storage())
            if all(isinstance(n, int) for n in (*tensor.shape, *tensor.stride(), tensor.storage_offset())):
                start = int(tensor.storage_offset()) * tensor.element_size()
                found.append(Region(storage, start, start + byte_span(tensor)))
            else:
                found.append(Region(storage, 0, float("inf")))
    return found


def reads(node: Node) -> list[Node]:
    """The arguments whose memory `node` may read. Taking a tensor out of a list reads none."""
    takes_item = node.target is operator.getitem and isinstance(value_of(node.args[0]), list | tuple)
    return [] if takes_item else node.all_input_nodes


def renamed_tensor(node: Node, op: Elementwise | None) -> Node | None:
    """The argument that `node` returns itself: after an in-place op, or a cast that changes nothing."""
    if op is None:
        return None
    if op.written is not None:
        return op.written
    source = op.arguments["input"] if op.name == "cast" else None
    if isinstance(source, Node) and regions(node) and regions(node) == regions(source):
        return source
    return None


def overlapping_tensors(tensors: Iterable[Node]) -> set[Node]:
    """The subset of these distinct tensors that share memory with another of them."""
    by_storage: dict[Any, list[Span[Node]]] = defaultdict(list)
    for node in tensors:
        for region in regions(node):
            by_storage[region.storage].append(Span(region.start, region.end, True, node))
    return {node for spans in by_storage.values() for node in overlapping(spans)}


class RegionSet:
    """Regions, each with the latest position in the graph at which it was added."""

    def __init__(self) -> None:
        # A storage is cut at sorted offsets, since it may be one flat buffer for a whole model.
        # Each piece, from its offset to the next, has a position.
        self._pieces: dict[StorageWeakRef, tuple[list[float], list[int]]] = {}

    def add(self, node: Node, position: int) -> None:
        for storage, start, end in regions(node):
            offsets, positions = self._pieces.setdefault(storage, ([0], [-1]))
            for offset in (start, end):
                if offsets[(index := bisect_right(offsets, offset)) - 1] != offset:
                    offsets.insert(index, offset)
                    positions.insert(index, positions[index - 1])
            for index in range(bisect_left(offsets, start), bisect_left(offsets, end)):
                positions[index] = max(position, positions[index])

    def touches(self, node: Node, after: int) -> bool:
        for storage, start, end in regions(node):
            if start < end and storage in self._pieces:
                offsets, positions = self._pieces[storage]
                if max(positions[bisect_right(offsets, start) - 1 : bisect_left(offsets, end)]) > after:
                    return True
        return False
