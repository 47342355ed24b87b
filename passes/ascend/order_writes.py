"""Make every reader of a value precede the node that overwrites it on the device.

    y = mm(x, p); q = sub(p, g); copy_(p, q)    ->    ...; copy_(p, copy_after(q, [y]))

torchair lets the node that computes an input's new value write into the input, and CANN's fused ops
overwrite their operands, but nothing orders other readers first. A fused op waits through one of its
scalars, which costs no pass over memory. If a reader needs the op's result, the op works on a copy.
"""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compiled_optim.ir.cann_ops import COPY_AFTER, OVERWRITES
from compiled_optim.passes.analysis.aliases import origin, readers
from compiled_optim.passes.analysis.nodes import is_scalar, value_of
from compiled_optim.passes.splice import ancestors, call, depth_first

aten = torch.ops.aten


def order_writes(gm: GraphModule) -> int:
    """Return the number of writers held back. Run it after `separate_writes`."""
    writes = gm.graph.find_nodes(op="call_function", target=aten.copy_.default)
    fused = [node for node in gm.graph.nodes if node.target in OVERWRITES]
    matches = sum(_order_fused(node, writes) for node in fused) + sum(map(_order_write, writes))
    if matches:
        _sort(gm)
    return matches


def _order_fused(op: Any, writes: list[Any]) -> bool:
    changed, waits_for = False, []
    for index in range(OVERWRITES[op.target]):
        operand = origin(op.args[index])
        late = _unordered(readers(operand), op)
        must_survive = operand.op == "placeholder" and not any(w.args[0] is operand for w in writes)
        used_twice = sum(isinstance(a, Node) and origin(a) is operand for a in op.args) > 1
        if must_survive or used_twice or op in ancestors(late) or any(map(_reads_at_the_end, late)):
            with op.graph.inserting_before(op):
                op.update_arg(index, call(op.graph, COPY_AFTER, op.args[index], []))
            changed = True
        else:
            waits_for += late
    if waits_for:
        index = next(i for i, argument in enumerate(op.args) if is_scalar(argument))
        op.update_arg(index, _copy_after(op.args[index], waits_for, op))
    return changed or bool(waits_for)


def _order_write(write: Any) -> bool:
    target, value = write.args
    writer: Any = origin(value)
    writer = writer.args[0] if writer.target is operator.getitem else writer
    # A caller that is handed an input sees its new value, as it does in eager mode.
    late = [reader for reader in _unordered(readers(target), writer) if reader.op != "output"]
    if late:
        write.update_arg(1, _copy_after(value, late, write))
    return bool(late)


def _unordered(candidates: list[Node], writer: Node) -> list[Node]:
    others = [node for node in candidates if node is not writer]
    earlier = ancestors([writer]) if others else set()
    return [node for node in others if node not in earlier]


def _reads_at_the_end(node: Node) -> bool:
    return node.op == "output" or node.target is aten.copy_.default


def _copy_after(value: Node, earlier: list[Node], user: Node) -> Node:
    graph = value.graph
    with graph.inserting_before(user):
        tensors = [n if isinstance(value_of(n), torch.Tensor) else next(iter(n.users)) for n in earlier]
        tensors = [n for n in tensors if isinstance(value_of(n), torch.Tensor)]
        return call(graph, COPY_AFTER, value, list(dict.fromkeys(tensors)))


def _sort(gm: GraphModule) -> None:
    """Put nodes after those that they now wait for, and all writes last."""
    *nodes, output = gm.graph.nodes
    for node in depth_first(sorted(nodes, key=lambda n: n.target is aten.copy_.default), set(nodes)):
        output.prepend(node)
