"""Rewrite element-wise ops as ATen primitives on tensors of one dtype, with writes last.

    p.addcmul_(g, g, value=s)    ->    t = _to_copy(s, float32); copy_(p, add(p, mul(mul(t, g), g)))

Later passes and the targets then see one spelling, and every rounding is a separate node.
Other ops are traced as they are.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from compiled_optim.ir.whole_ops import reconciled
from compiled_optim.passes.analysis.nodes import dtype_of, elementwise, is_scalar, value_of
from compiled_optim.passes.explicit import ExplicitArithmetic
from compiled_optim.passes.splice import trace

aten = torch.ops.aten


def canonicalise(gm: GraphModule) -> int:
    """Return the number of element-wise ops rewritten."""
    interpreter = ExplicitArithmetic(gm)
    if interpreter.ops:
        inputs = [value_of(node) for node in gm.graph.find_nodes(op="placeholder")]
        traced = trace(interpreter.run, inputs)
        _drop_copies(traced)
        _share_repeats(traced)
        traced.graph.eliminate_dead_code()
        for node in traced.graph.find_nodes(op="get_attr"):
            setattr(gm, node.target, getattr(traced, node.target))
        gm.graph = traced.graph
    return len(interpreter.ops)


def _drop_copies(gm: GraphModule) -> None:
    """Remove copies, except those that outlive a write to their source, broadcast, or leave the graph."""
    for node in list(gm.graph.nodes):
        if (
            node.target in (aten.detach.default, aten.alias.default)
            and node.args[0].target is aten.view.dtype
        ):
            node.replace_all_uses_with(node.args[0])  # Functionalisation adds one to every bit cast.
            gm.graph.erase_node(node)
        elif node.target in (aten.clone.default, aten.copy.default):
            source = node.args[-1]
            only_elementwise = all(elementwise(user) for user in node.users)
            stored = any(user.target is aten.copy_.default for user in node.users)
            fresh = elementwise(source) is not None or getattr(source, "target", None) is reconciled.op
            same = elementwise(node) and is_scalar(source) == is_scalar(node)
            if (same and only_elementwise and (fresh or not stored)) or _only_stores_a_cast(node):
                node.replace_all_uses_with(source)
                gm.graph.erase_node(node)


def _only_stores_a_cast(node: Any) -> bool:
    """Whether a copy only passes a cast on to a write. This covers int16 and fp8, unlike `elementwise`."""
    source = node.args[-1]
    return (
        node.target is aten.copy.default
        and getattr(source, "target", None) in (aten._to_copy.default, aten.view.dtype)
        and (dtype_of(source), is_scalar(source)) == (dtype_of(node), is_scalar(node))
        and all(user.target is aten.copy_.default for user in node.users)
    )


def _share_repeats(gm: GraphModule) -> None:
    seen: dict[str, Node] = {}
    for node in list(gm.graph.nodes):
        op = elementwise(node)
        if op is not None and op.written is None and all(elementwise(user) for user in node.users):
            first = seen.setdefault(f"{node.target}{node.args}{node.kwargs}", node)
            if first is not node:
                node.replace_all_uses_with(first)
                gm.graph.erase_node(node)
