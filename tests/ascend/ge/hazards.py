"""Ways in which a recorded graph can go wrong on a device although the interpreter gets it right.

The checks assume the worst that GE is free to do: it drops aliasing ops such as Identity, lets the
node that computes an assigned output write straight into the input's memory, and orders nodes by
their edges alone.
"""

from collections import defaultdict
from typing import NamedTuple

from tests.ascend.ge.graph import INPUT_TYPES, Node, Value
from tests.ascend.ge.ops import OPS


class UnorderedReader(NamedTuple):
    input: Node
    writer: Node
    reader: Node  # NetOutput when the old value is itself returned, or copied into another input


def unordered_readers(graph):
    """Find the nodes that need an input's old value but may run after it is overwritten."""
    readers = defaultdict(dict)
    for node in graph.live_nodes:
        if node.type == "Shape":  # It looks at a tensor's description, not at its memory.
            continue
        # An aliasing op touches no memory; its consumers do.
        for value in node.inputs[1:] if is_alias(node) else node.inputs:
            if value:
                readers[skip_aliases(value)][node] = None

    hazards = []
    for old_value, writer in overwrites(graph):
        others = [reader for reader in readers[old_value] if reader is not writer]
        ordered = writer.ancestors() if others else set()
        hazards += [UnorderedReader(owner(old_value), writer, node) for node in others if node not in ordered]
    return hazards


def lost_writes(graph):
    """Find the inputs that the program mutates and torchair never writes.

    torchair gives each output one buffer, so a value copied into two inputs reaches only the last.
    """
    lost = graph.mutated_inputs - set(graph.assigned_outputs.values())
    return [graph.inputs[index] for index in sorted(lost)]


def overwrites(graph):
    """Yield (value held in an input's memory, node that replaces it)."""
    latest = {node: Value(node) for node in graph.inputs}
    for node in graph.live_nodes:
        for port, value in node.overwritten.items():
            if (source := owner(value)).type in INPUT_TYPES:
                yield skip_aliases(value), node
                latest[source] = Value(node, port)
    for output_index, input_index in graph.assigned_outputs.items():
        new_value = skip_aliases(graph.net_output.inputs[output_index])
        target = graph.inputs[input_index]
        if owner(new_value) is not target:
            yield latest[target], new_value.node


def is_alias(node):
    return node.type in OPS and OPS[node.type].aliases


def skip_aliases(value):
    while is_alias(value.node):
        value = value.node.inputs[0]
    return value


def owner(value):
    """The node that allocated the memory in which a value lives."""
    value = skip_aliases(value)
    while value.port in value.node.overwritten:
        value = skip_aliases(value.node.overwritten[value.port])
    return value.node
