"""The tensors that a Dynamo graph is run on, and whether those that it writes overlap any other."""

import operator
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch.fx import GraphModule

from compiled_optim._torch.tensors import guard
from compiled_optim.ir.layout import refuse_freed
from compiled_optim.ir.spans import Span, byte_span, overlapping
from compiled_optim.passes.analysis.memory import RegionSet
from compiled_optim.passes.analysis.nodes import is_input, surely_written, value_of
from compiled_optim.state.shards import is_sharded, local


class GraphInputs:
    """Checks a graph's inputs for overlap. Dynamo does not guard on that, and compilers reorder writes."""

    def __init__(self, gm: GraphModule, written: RegionSet | None = None) -> None:
        """By default, only what the graph surely writes counts as written."""
        self._gm = gm
        if written is None:
            written = RegionSet()
            for target in (target for node in gm.graph.nodes for target in surely_written(node)):
                written.add(target, 0)
        nodes = [
            *gm.graph.find_nodes(op="placeholder"),
            *filter(is_input, gm.graph.find_nodes(op="get_attr")),
        ]
        self._attributes = [operator.attrgetter(str(node.target)) for node in nodes if node.op == "get_attr"]
        self._positions = [index for index, node in enumerate(nodes) if has_plain_memory(value_of(node))]
        self._written = [written.touches(nodes[index], -1) for index in self._positions]
        self._written_shards = [
            index
            for index, node in enumerate(nodes)
            if is_sharded(value_of(node)) and written.touches(node, -1)
        ]
        self._same_layout: Any = None
        self._byte_spans: list[int] = []
        self._clear: list[int] | None = None

    def _values(self, args: Sequence[Any]) -> list[Any]:
        # Fetched each time, since Dynamo drops these attributes to free a dead optimizer's tensors.
        return [*args, *(attribute(self._gm) for attribute in self._attributes)]

    def tensors(self, args: Sequence[Any]) -> list[torch.Tensor]:
        values = self._values(args)
        return [values[index] for index in self._positions]

    def written_addresses(self, args: Sequence[Any]) -> set[int]:
        values = self._values(args)
        plain = {values[index].data_ptr() for index in compress(self._positions, self._written)}
        return plain | {local(values[index]).data_ptr() for index in self._written_shards}

    def overlap(self, args: Sequence[Any]) -> bool:
        if not any(self._written):
            return False
        tensors = self.tensors(args)
        if self._same_layout is None or not self._same_layout(*tensors):
            self._same_layout, self._byte_spans, self._clear = (
                guard(tensors),
                list(map(byte_span, tensors)),
                None,
            )
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        if addresses != self._clear:
            refuse_freed(tensors, addresses)
            spans = zip(addresses, self._byte_spans, self._written, strict=True)
            if overlapping(Span(start, start + size, written, None) for start, size, written in spans):
                return True
            self._clear = addresses
        return False


def has_plain_memory(value: Any) -> bool:
    is_plain = isinstance(value, torch.Tensor) and not hasattr(value, "__tensor_flatten__")
    return is_plain and value.layout == torch.strided and value.device.type != "meta"
