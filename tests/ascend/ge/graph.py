"""A GE graph as plain Python objects, parsed from the protobuf that torchair sends to CANN."""

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch

INPUT_TYPES = {"Data", "RefData"}
NON_COMPUTE_TYPES = INPUT_TYPES | {"Const", "NetOutput"}
CONTROL_PORT = -1
PLACEMENTS = {0: "host", 1: "device"}


class GraphError(RuntimeError):
    """GE would refuse this graph, or the interpreter does not model it."""


class Value(NamedTuple):
    node: "Node"
    port: int = 0


@dataclass(eq=False, repr=False)
class Node:
    name: str
    type: str
    attrs: dict
    input_names: list
    output_names: list
    inputs: list = field(default_factory=list)  # Values, with None for an omitted optional input
    control_inputs: list = field(default_factory=list)  # Nodes that must finish first

    @property
    def predecessors(self):
        return {value.node for value in self.inputs if value} | set(self.control_inputs)

    @property
    def overwritten(self):
        """Output port -> the Value whose memory it takes. GE pairs an output and an input by name."""
        inputs = dict(zip(self.input_names, self.inputs, strict=True))
        return {port: inputs[name] for port, name in enumerate(self.output_names) if inputs.get(name)}

    def ancestors(self):
        found, pending = set(), [self]
        while pending:
            new = pending.pop().predecessors - found
            found |= new
            pending += new
        return found

    def __repr__(self):
        return f"{self.type} {self.name!r}"


@dataclass(eq=False, repr=False)
class Graph:
    name: str
    nodes: list  # in an order that respects data and control edges
    options: dict
    input_placements: list  # "host" or "device"
    output_dtypes: list
    # The protobuf does not hold these; the recording fills them in.
    mutated_inputs: set | None = None  # indexes of the inputs that the program copies into
    assigned_outputs: dict | None = None  # output index -> index of the input that is its buffer
    runs: int = 0

    @cached_property
    def inputs(self):
        nodes = [node for node in self.nodes if node.type in INPUT_TYPES]
        return sorted(nodes, key=lambda node: node.attrs["index"])

    @cached_property
    def net_output(self):
        (node,) = self.nodes_of_type("NetOutput")
        return node

    @cached_property
    def live_nodes(self):
        """GE prunes whatever the outputs do not depend on, in-place ops included."""
        needed = self.net_output.ancestors() | {self.net_output}
        return [node for node in self.nodes if node in needed]

    def nodes_of_type(self, op_type):
        return [node for node in self.nodes if node.type == op_type]

    def op_counts(self):
        """Compute nodes by type, as torchair emitted them: before any of CANN's own passes."""
        return Counter(node.type for node in self.nodes if node.type not in NON_COMPUTE_TYPES)

    def __repr__(self):
        return f"<{self.name}: {len(self.inputs)} inputs, {dict(self.op_counts())}>"

    def __str__(self):
        lines = []
        for node in self.nodes:
            operands = [f"{value.node.name}:{value.port}" if value else "-" for value in node.inputs]
            operands += [f"after {other.name}" for other in node.control_inputs]
            lines.append(f"{node.name} = {node.type}({', '.join(operands)})")
        return "\n".join(lines)


def parse_graph(serialized, options):
    from torchair._ge_concrete_graph.ge_ir_pb2 import ModelDef

    (proto,) = ModelDef.FromString(serialized).graph
    nodes = {op.name: parse_node(op) for op in proto.op}
    if len(nodes) != len(proto.op):
        raise GraphError(f"{proto.name} has two nodes with one name")
    for op in proto.op:
        connect(nodes[op.name], op.input, nodes)
    return Graph(
        name=proto.name,
        nodes=sort_topologically(list(nodes.values())),
        options=dict(options),
        input_placements=[PLACEMENTS[code] for code in proto.attr["_input_placements"].list.i],
        output_dtypes=[torch_dtype(code) for code in proto.attr["_output_dtypes"].list.i],
    )


def parse_node(op):
    # A leading underscore marks the engine's bookkeeping, which is no part of the op's prototype.
    attrs = {name: parse_attr(attr) for name, attr in op.attr.items() if not name.startswith("_")}
    attrs = {name: value for name, value in attrs.items() if not name.endswith("_layout_info")}
    input_names = [desc.name for desc in op.input_desc]
    if op.type in INPUT_TYPES:
        desc = op.output_desc[0]
        attrs |= {"dtype": descriptor_dtype(desc), "shape": list(desc.shape.dim)}
        input_names = []
    return Node(op.name, op.type, attrs, input_names, [desc.name for desc in op.output_desc])


def connect(node, edges, nodes):
    for edge in edges:
        if not edge:
            node.inputs.append(None)
            continue
        name, _, port = edge.rpartition(":")
        if name not in nodes:
            raise GraphError(f"{node} reads {edge!r}, which is not in the graph")
        if int(port) == CONTROL_PORT:
            node.control_inputs.append(nodes[name])
        else:
            node.inputs.append(Value(nodes[name], int(port)))


def sort_topologically(nodes):
    """Keep torchair's order wherever the edges allow it."""
    waiting = [len(node.predecessors) for node in nodes]
    successors = defaultdict(list)
    for position, node in enumerate(nodes):
        for predecessor in node.predecessors:
            successors[predecessor].append(position)
    ready = [position for position, count in enumerate(waiting) if count == 0]
    ordered = []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)])
        for position in successors[ordered[-1]]:
            waiting[position] -= 1
            if waiting[position] == 0:
                heapq.heappush(ready, position)
    if len(ordered) != len(nodes):
        raise GraphError("the graph has a cycle")
    return ordered


def parse_attr(attr):
    kind = attr.WhichOneof("value")
    if kind == "t":
        return parse_tensor(attr.t)
    if kind == "s":
        return attr.s.decode()
    if kind == "list":
        return [*attr.list.i, *attr.list.f, *attr.list.b, *attr.list.s]
    return getattr(attr, kind) if kind else None


def parse_tensor(proto):
    dtype, shape = descriptor_dtype(proto.desc), torch.Size(proto.desc.shape.dim)
    if shape.numel() == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(proto.data), dtype=dtype, count=shape.numel()).reshape(shape)


def torch_dtype(code):
    from torchair.ge._ge_graph import ge_type_to_torch_type

    return ge_type_to_torch_type(code)


def descriptor_dtype(desc):
    """Descriptors number their dtypes differently from attributes."""
    from torchair.ge._ge_graph import _ge_proto_dtype_to_ge_dtype

    return torch_dtype(_ge_proto_dtype_to_ge_dtype(desc.dtype))
