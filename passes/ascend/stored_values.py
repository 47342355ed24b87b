"""Shared by the recognisers: finds a canonical graph's fp32 state, and replaces a chain by one op."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from compiled_optim._torch.tracing import OpOverload, is_mutating
from compiled_optim.ir.whole_ops import reconciled
from compiled_optim.passes.analysis.nodes import dtype_of, is_scalar, op_name
from compiled_optim.passes.splice import ancestors, call, move_readers_after

aten = torch.ops.aten


class Stored(NamedTuple):
    """An input's fp32 value before and after the update, whatever dtype it is kept in.

    A master's old value is the one that has been reconciled with its weight.
    """

    old: Node
    new: Node
    # `where(skip, old, new)`, if that is what is stored.
    unless_skipped: Any = None


def weights_with_state(graph: Graph) -> list[tuple[Stored, list[Stored]]]:
    """Pair each stored value with the other stored values that its new value is computed from."""
    stored = _stored_values(graph)
    feeding = (ancestors([value.new]) for value in stored)
    return [
        (value, [other for other in stored if other is not value and other.new in earlier])
        for value, earlier in zip(stored, feeding, strict=True)
    ]


def _stored_values(graph: Graph) -> list[Stored]:
    """The values that the graph stores. Empty unless all writes come last, as after `canonicalise`."""
    calls: list[Any] = [node for node in graph.nodes if node.op not in ("placeholder", "get_attr", "output")]
    writes: list[Any] = []
    while calls and calls[-1].target is aten.copy_.default:
        writes.insert(0, calls.pop())
    if any(not _is_pure(node) for node in calls):
        return []
    found = []
    for target, value in (write.args for write in writes):
        if dtype_of(target) != torch.float32:
            loads = [user for user in target.users if op_name(user) == "_to_copy"]
            if len(loads) != 1 or op_name(value) != "_to_copy":
                continue
            target, value = loads[0], value.args[0]
        target = next((user for user in target.users if user.target is reconciled.op), target)
        if dtype_of(target) == dtype_of(value) == torch.float32 and not is_scalar(value):
            can_skip = (
                value.target is aten.where.self and is_scalar(value.args[0]) and value.args[1] is target
            )
            found.append(Stored(target, value.args[2], value) if can_skip else Stored(target, value))
    return found


def _is_pure(node: Node) -> bool:
    if isinstance(node.target, OpOverload):
        return not is_mutating(node.target)
    return node.target is operator.getitem


def tensors_before(node: Node) -> list[Node]:
    """The fp32 tensors that `node` is computed from, latest first."""
    found = ancestors(node.all_input_nodes)
    return [
        n
        for n in reversed(node.graph.nodes)
        if n in found and not is_scalar(n) and dtype_of(n) == torch.float32
    ]


def replace_chain(
    op: Any,
    state: Sequence[Stored],
    grad: Node,
    scalars: Callable[[], Sequence[Node]],
    neutral: Sequence[float],
    *options: Any,
) -> bool:
    """Compute `state` by `op(*old, grad, *scalars, *options)`, unless an intermediate is read elsewhere.

    The op works in place, so old values cannot be selected after it. A step is skipped instead by giving it
    a zero gradient and the `neutral` scalars, with which it changes nothing.
    """
    skips = {stored.unless_skipped and stored.unless_skipped.args[0] for stored in state}
    if len(skips) > 1:
        return False
    (skip,) = skips
    graph, results = grad.graph, [stored.unless_skipped or stored.new for stored in state]
    operands = [*(stored.old for stored in state), grad]
    chain = {node for node in ancestors(results, stop=operands) if not is_scalar(node)}
    if any(user not in chain for node in chain - set(results) for user in node.users):
        return False
    with graph.inserting_before(results[0]):
        inputs = [*operands, *scalars()]
        if skip is not None:
            for index, value in enumerate((0.0, *neutral), len(state)):
                constant = call(
                    graph, aten.scalar_tensor.default, value, dtype=torch.float32, device=torch.device("cpu")
                )
                inputs[index] = call(graph, aten.where.self, skip, constant, inputs[index])
        if not ancestors(inputs).isdisjoint(results):
            graph.eliminate_dead_code()
            return False
        fused = call(graph, op, *inputs, *options)
        items = [call(graph, operator.getitem, fused, index) for index in range(len(results))]
    for result, item in zip(results, items, strict=True):
        result.replace_all_uses_with(item)
    for node in reversed(graph.nodes):
        if node in chain:
            graph.erase_node(node)
    for item in items:
        move_readers_after(item)
    graph.eliminate_dead_code()
    return True
