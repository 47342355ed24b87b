"""Finds the element-wise chains that can be moved to the end of a graph without changing its meaning."""

from collections import defaultdict
from dataclasses import dataclass

from torch.fx import Graph, Node

from compiled_optim._torch.tracing import OpOverload, is_mutating
from compiled_optim.ir.ops import FLOATS
from compiled_optim.passes.analysis.memory import RegionSet, overlapping_tensors, reads, renamed_tensor
from compiled_optim.passes.analysis.modes import plain_nodes
from compiled_optim.passes.analysis.nodes import dtype_of, elementwise, is_input, is_scalar, op_name, value_of
from compiled_optim.passes.analysis.scalar_work import ScalarWork
from compiled_optim.passes.splice import depth_first

# After one of these the recorded shapes and strides no longer hold for the whole graph.
_RESHAPES_IN_PLACE = {
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_"),
    *("resize_", "resize_as_", "set_", "resize_storage_bytes_"),
}
ALLOCATIONS = ("zeros_like", "ones_like", "empty_like", "full_like", "zeros", "empty", "empty_strided")
# Any other op that we cannot describe is assumed to write its arguments.
_ONLY_READS = {
    *("norm", "sum", "mean", "amax", "max", "min", "mm", "matmul", "size", "numel", "stack", "getitem"),
    *("_foreach_norm", *ALLOCATIONS),
}


@dataclass
class Chain:
    """One tensor's update, with the scalar work that feeds it, in graph order."""

    nodes: list[Node]
    scalars: list[Node]
    operands: list[Node]
    written: set[Node]


class ChainFinder:
    def __init__(self, graph: Graph) -> None:
        self.nodes = list(graph.nodes)
        self.position = {node: index for index, node in enumerate(self.nodes)}
        self.plain = plain_nodes(graph)
        self.ops = {node: op for node in self.nodes if node in self.plain and (op := elementwise(node))}
        # `tensor[node]` is the node that first named the tensor which `node` returns.
        self.tensor: dict[Node, Node] = {}
        self.written_by_any = RegionSet()
        self.written_opaquely = RegionSet()
        for node in self.nodes:
            source = renamed_tensor(node, self.ops.get(node))
            self.tensor[node] = self.tensor[source] if source else node
            for target in self.writes(node):
                self.written_by_any.add(target, self.position[node])
                if node not in self.ops:
                    self.written_opaquely.add(target, self.position[node])
        self._inputs = RegionSet()
        for node in filter(is_input, self.nodes):
            self._inputs.add(node, 0)
        self.overlapping = overlapping_tensors(
            {self.tensor[a] for node in self.ops for a in node.all_input_nodes}
        )

    @property
    def reshapes_in_place(self) -> bool:
        return any(op_name(node) in _RESHAPES_IN_PLACE for node in self.nodes)

    def find(self) -> list[Chain]:
        if self.reshapes_in_place:
            return []
        work = ScalarWork(self.position, self.ops, self.tensor, self.written_by_any, self._can_copy)
        chains = (self._chain(nodes, work) for nodes in self.connected(self._movable(work)))
        # A chain that writes only temporaries is better left to the downstream compiler.
        return [chain for chain in chains if any(map(self._outlives_graph, chain.written))]

    def _outlives_graph(self, node: Node) -> bool:
        is_new_state = op_name(node) in ALLOCATIONS and any(user.op == "output" for user in node.users)
        return is_new_state or self._inputs.touches(node, -1)

    def writes(self, node: Node) -> list[Node]:
        op = self.ops.get(node) or elementwise(node)
        if op is not None:
            return [op.written] if op.written else []
        if isinstance(node.target, OpOverload):
            return node.all_input_nodes if is_mutating(node.target) else []
        only_reads = node.op == "output" or (op_name(node) in _ONLY_READS and "out" not in node.kwargs)
        return [] if only_reads else node.all_input_nodes

    def _movable(self, work: ScalarWork) -> list[Node]:
        """The nodes that can move to the end: those that need not precede any later node that stays."""
        read_later, written_later = RegionSet(), RegionSet()
        needed: set[Node] = set()
        feeds_a_write: set[Node] = set()
        movable = []
        for node in reversed(self.nodes):
            here, op = self.position[node], self.ops.get(node)
            tensors = [a for a in node.all_input_nodes if not is_scalar(a)]
            if (
                op is not None
                and not is_scalar(node)
                and node not in needed
                and (op.written is not None or self.tensor[node] in feeds_a_write or node in feeds_a_write)
                and (op.written is None or self._can_overwrite(op.written, here, read_later))
                and not any(written_later.touches(a, here) for a in tensors)
                and work.of(node) is not None
            ):
                movable.append(node)
                feeds_a_write.update(tensors)
                continue
            for argument in reads(node):
                # A graph's caller looks at its inputs only after every node has run.
                if node.op == "output" and self.tensor[argument] not in self.ops:
                    continue
                needed.update((argument, self.tensor[argument]))
                read_later.add(argument, here)
            for target in self.writes(node):
                written_later.add(target, here)
        return movable[::-1]

    def _can_overwrite(self, target: Node, here: int, read_later: RegionSet) -> bool:
        tensor = self.tensor[target]
        made_by_autograd = value_of(tensor).requires_grad and not self._inputs.touches(tensor, -1)
        return not (made_by_autograd or tensor in self.overlapping or read_later.touches(target, here))

    def _can_copy(self, scalar: Node) -> bool:
        """Whether a chain can recompute this scalar: only element-wise ops make it and write to it."""
        return scalar in self.ops and not (
            scalar in self.overlapping or self.written_opaquely.touches(scalar, -1)
        )

    def connected(self, movable: list[Node]) -> list[list[Node]]:
        """Group nodes that share a tensor, unless it is one that they all merely read."""
        parent: dict[Node, Node] = {}

        def root(node: Node) -> Node:
            while parent.setdefault(node, node) is not node:
                parent[node] = node = parent[parent[node]]
            return node

        produced = {self.tensor[n] for n in movable if self.tensor[n] is n or self.ops[n].written}
        for node in movable:
            for argument in (node, *node.all_input_nodes):
                if self.tensor[argument] in produced:
                    parent[root(self.tensor[argument])] = root(node)
        groups: dict[Node, list[Node]] = defaultdict(list)
        for node in movable:
            if self.tensor[node] in produced:
                groups[root(node)].append(node)
        return list(groups.values())

    def _chain(self, nodes: list[Node], work: ScalarWork) -> Chain:
        members = set(nodes).union(*(work.of(node) or () for node in nodes))
        # A node that only renames a tensor has no work to do in the chain.
        ordered = sorted(
            (n for n in members if self.tensor[n] is n or self.ops[n].written), key=self.position.__getitem__
        )
        if not any(is_scalar(node) and self.ops[node].written for node in ordered):
            ordered = self._scalars_on_demand(ordered)
        inputs = dict.fromkeys(
            self.tensor[argument]
            for node in ordered
            for argument in node.all_input_nodes
            if self.tensor[argument] not in members
        )
        operands = [node for node in inputs if not is_scalar(node)]
        written = {self.tensor[node] for node in nodes if self.ops[node].written} & set(operands)
        if any(dtype_of(node) not in FLOATS for node in operands):
            written = set()
        return Chain(ordered, [node for node in inputs if is_scalar(node)], operands, written)

    def _scalars_on_demand(self, ordered: list[Node]) -> list[Node]:
        """Move scalar nodes to their first use, so that chains which share them have the same order."""
        tensor_work = [node for node in ordered if not is_scalar(node)]
        return depth_first(tensor_work, set(ordered), self.tensor.__getitem__)
