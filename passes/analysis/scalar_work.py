"""Decides which scalars a chain recomputes, and which it reads after the rest of the graph has run."""

from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Node

from compiled_optim.passes.analysis.memory import RegionSet
from compiled_optim.passes.analysis.nodes import Elementwise, is_input, is_scalar

# Each chain gets a copy of its scalar work, so work that grows with the model, such as a global norm
# summed in a loop, must stay where it is. These bound a copy's ops, and the results of other ops it reads.
_MOST_OPS = 128
_MOST_RESULTS = 4


class _Work(NamedTuple):
    ops: frozenset[Node] = frozenset()
    results: frozenset[Node] = frozenset()


class ScalarWork:
    """The scalar work behind each element-wise node. `position` has the graph's nodes in order."""

    def __init__(
        self,
        position: dict[Node, int],
        ops: dict[Node, Elementwise],
        tensor: dict[Node, Node],
        written: RegionSet,
        can_copy: Callable[[Node], bool],
    ) -> None:
        self._position, self._elementwise, self._tensor, self._written = position, ops, tensor, written
        self._ops = {n: op for n, op in ops.items() if is_scalar(n) and can_copy(tensor[n])}
        overwritten = {tensor[node] for node, op in self._ops.items() if op.written}
        self._too_large: set[Node] = set()
        # A chain cannot both recompute an early value of a tensor and read its final one.
        if (torn := self._walk(set())) and self._walk(torn):
            self._walk(overwritten)

    def of(self, reader: Node) -> frozenset[Node] | None:
        """Nodes that recompute the scalars which `reader` reads, from values that last to the graph's end.

        Empty if they are simply read at the end; None if neither is possible.
        """
        work = self._read[reader]
        return None if work is None else work.ops

    def _walk(self, uncopied: set[Node]) -> set[Node]:
        """Find each node's work.

        Returns the tensors whose early value can be recomputed, but not a later one.
        """
        self._read: dict[Node, _Work | None] = {}
        latest: dict[Node, _Work] = {}
        torn = set()
        for node in self._position:
            if node not in self._elementwise:
                continue
            scalars = [a for a in node.all_input_nodes if is_scalar(a)]
            self._read[node] = work = self._merged(scalars, latest, self._position[node])
            tensor = self._tensor[node]
            if node not in self._ops or tensor in uncopied:
                continue
            if tensor is not node and (self._ops[node].written is None or tensor not in latest):
                continue
            if any(self._tensor[a] in self._too_large for a in scalars) or (
                work is not None and (len(work.ops) >= _MOST_OPS or len(work.results) > _MOST_RESULTS)
            ):
                self._too_large.add(tensor)
            elif work is not None:
                latest[tensor] = _Work(work.ops | {node}, work.results)
                continue
            if latest.pop(tensor, None) is not None:
                torn.add(tensor)
        return torn

    def _merged(self, scalars: list[Node], latest: dict[Node, _Work], read_at: int) -> _Work | None:
        parts = []
        for scalar in scalars:
            tensor = self._tensor[scalar]
            if tensor not in latest and self._written.touches(scalar, read_at - 1):
                return None
            parts.append(
                latest.get(tensor) or _Work(results=frozenset(() if is_input(tensor) else (tensor,)))
            )
        return _Work(*(frozenset().union(*sets) for sets in zip(*parts, strict=True)))
