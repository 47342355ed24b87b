"""Which nodes name the same tensor, and which tensors share memory."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from compiled_optim._torch.tracing import tree_leaves
from compiled_optim.ir.spans import Span, extent, overlapping
from compiled_optim.passes.analysis.nodes import Elementwise, value_of


class Region(NamedTuple):
    storage: StorageWeakRef
    start: float
    end: float


def regions(node: Node) -> list[Region]:
    """The bytes behind a node's tensors; the whole storage where shapes are symbolic."""
    value = value_of(node)
    found = []
    for tensor in [value] if isinstance(value, torch.Tensor) else tree_leaves(value):
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
            storage = StorageWeakRef(tensor.untyped_storage())
            if all(isinstance(n, int) for n in (*tensor.shape, *tensor.stride(), tensor.storage_offset())):
                start = int(tensor.storage_offset()) * tensor.element_size()
                found.append(Region(storage, start, start + extent(tensor)))
            else:
                found.append(Region(storage, 0, float("inf")))
    return found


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


def tangled(tensors: Iterable[Node]) -> set[Node]:
    """Those of these distinct tensors that overlap another of them."""
    by_storage: dict[Any, list[Span[Node]]] = defaultdict(list)
    for node in tensors:
        for region in regions(node):
            by_storage[region.storage].append(Span(region.start, region.end, True, node))
    return {node for spans in by_storage.values() for node in overlapping(spans)}


class RegionSet:
    """Regions, each with the latest position in the graph at which it was added."""

    def __init__(self) -> None:
        self._by_storage: dict[StorageWeakRef, dict[Region, int]] = defaultdict(dict)

    def add(self, node: Node, position: int) -> None:
        for region in regions(node):
            known = self._by_storage[region.storage]
            known[region] = max(position, known.get(region, -1))

    def touches(self, node: Node, after: int) -> bool:
        return any(
            position > after and other.start < region.end and region.start < other.end
            for region in regions(node)
            for other, position in self._by_storage.get(region.storage, {}).items()
        )
