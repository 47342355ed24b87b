"""Rewrites a formula's torch ops to write into its operands and a few scratch tensors, with the same bits.

Run as written, each op allocates its result, the results are copied back, and the scalars are worked out
again for every piece of a tensor. On a CPU that takes as long as the arithmetic.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from compiled_optim._torch.tracing import isolated
from compiled_optim.ir.kernel import KernelKey
from compiled_optim.ir.ops import UNARY
from compiled_optim.passes.analysis.nodes import dtype_of, is_scalar, op_name, value_of
from compiled_optim.passes.splice import call, extract, trace

_WITH_OUT = (*UNARY, "add", "sub", "mul", "div", "lerp", "maximum", "minimum", "where")


class InPlace(NamedTuple):
    """`body(*scratch, *prologue(*scalars), *operands)` does what the formula does."""

    prologue: Callable[..., tuple[torch.Tensor, ...]]
    body: Callable[..., None]
    scratch: list[torch.dtype]


def _convert(source: torch.Tensor, dtype: torch.dtype, out: torch.Tensor) -> torch.Tensor:
    return out.copy_(source)


def _minus_quotient(start: Any, denominator: Any, numerator: Any, factor: Any, out: Any) -> Any:
    return torch.addcdiv(start, numerator, denominator, value=-factor.item(), out=out)


# `addcmul` does not round its last product. Adding it to -0 makes that harmless.
def _product(second: Any, first: Any, factor: Any, out: Any) -> Any:
    return torch.addcmul(_minus_zero(), first, second, value=factor.item(), out=out)


@functools.cache
def _minus_zero() -> torch.Tensor:
    return torch.tensor(-0.0, dtype=torch.float32, device="cpu")


# For each fused function, the path from its last op to its scalar: each op's name, and the argument to
# follow.
_FUSED: dict[Any, tuple[tuple[str, int], ...]] = {
    _minus_quotient: (("sub", 1), ("div", 0), ("mul", 0)),
    _product: (("mul", 0), ("mul", 0)),
}


def rewrite(key: KernelKey) -> InPlace:
    with isolated():
        inputs = [torch.zeros((), dtype=torch.float64) for _ in range(key.scalar_count)]
        inputs += [torch.zeros(2, dtype=dtype) for dtype in (*key.dtypes, *[torch.int32] * key.positioned)]
        gm = trace(key.formula, inputs, functionalise=False)
        for node in list(gm.graph.nodes):
            _narrow_scalars(node)
    given = gm.graph.find_nodes(op="placeholder")
    work = [node for node in gm.graph.nodes if node.op in ("call_function", "get_attr")]
    hoisted, rest = [n for n in work if is_scalar(n)], [n for n in work if not is_scalar(n)]
    if any((op_name(node) or "").endswith("_") for node in hoisted):
        raise NotImplementedError("a scalar that changes in place cannot be worked out beforehand")
    coefficients = tuple(dict.fromkeys(a for node in rest for a in node.all_input_nodes if is_scalar(a)))
    prologue = extract(given[: key.scalar_count], hoisted, coefficients, root=gm)
    body = extract([*coefficients, *given[key.scalar_count :]], rest)
    for node in list(body.graph.nodes):
        for function, path in _FUSED.items():
            _fuse(node, function, path)
    scratch = _assign_outputs(body.graph)
    body.recompile()
    return InPlace(prologue.forward, body.forward, scratch)


def _narrow_scalars(node: Node) -> None:
    """Cast an fp32 op's scalars once, in the prologue. The op would otherwise do it on every call."""
    if (
        op_name(node) in ("add", "sub", "mul", "div")
        and not is_scalar(node)
        and dtype_of(node) == torch.float32
    ):
        for scalar in filter(is_scalar, node.all_input_nodes):
            with node.graph.inserting_before(node):
                narrow = call(node.graph, torch.ops.aten._to_copy.default, scalar, dtype=torch.float32)
            node.replace_input_with(scalar, narrow)


def _fuse(node: Any, function: Callable[..., Any], path: tuple[tuple[str, int], ...]) -> None:
    chain, tensors, last = [], [], node
    for name, position in path:
        if not isinstance(last, Node) or op_name(last) != name or last.kwargs:
            return
        chain.append(last)
        tensors.append(last.args[1 - position])
        last = last.args[position]
    if not all(isinstance(a, Node) and _only_read(a) for a in (*chain, last, *tensors)) or not is_scalar(
        last
    ):
        return
    if any(len(inner.users) > 1 for inner in chain[1:]):
        return
    if all(dtype_of(a) == torch.float32 and not is_scalar(a) for a in (node, *tensors)):  # type: ignore[arg-type]
        node.target, node.args = function, (*tensors, last)
        for inner in chain[1:]:
            node.graph.erase_node(inner)


def _with_out(node: Node) -> Any:
    """The function that does the node's op into `out`, if there is one."""
    if node.target in _FUSED:
        return node.target
    if op_name(node) == "_to_copy" and node.kwargs.keys() == {"dtype"}:
        return _convert
    return getattr(torch, name) if (name := op_name(node)) in _WITH_OUT else None


def _only_read(node: Node) -> bool:
    """Whether no op makes a view of the value, or changes it before the final copy into an operand."""
    final = node.op == "placeholder"
    return all(
        _with_out(user)
        or (op_name(user) == "copy_" and not user.users and (final or user.args[0] is not node))
        for user in node.users
    )


def _assign_outputs(graph: Graph) -> list[torch.dtype]:
    """Gives ops an `out`. The scratch tensors become the first inputs; returns their dtypes."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    pending = {node: None for node in order if _with_out(node) and _only_read(node)}

    def may_overwrite(node: Node, old: Node, copy: Node | None = None) -> bool:
        unread = all(user is copy or order[user] <= order[node] for user in old.users)
        return node in pending and unread and dtype_of(node) == dtype_of(old)

    # A result goes straight into its operand, and so do the values that only lead up to it.
    outs: dict[Node, Node] = {}
    copies: Any = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    for copy in copies:
        operand, value = copy.args
        sources = [value] if operand.op == "placeholder" and _only_read(operand) else []
        while found := [n for n in sources if n not in outs and may_overwrite(n, operand, copy)]:
            outs[found[0]] = operand
            sources = [source for source in found[0].all_input_nodes if len(source.users) == 1]
    for copy in copies:
        if outs.get(copy.args[1]) is copy.args[0]:
            graph.erase_node(copy)

    holders: dict[Node, Node] = {}  # Each scratch tensor, and the value that it holds.
    for node in pending:
        if node not in outs:
            free = [tensor for tensor, held in holders.items() if may_overwrite(node, held)]
            with graph.inserting_before():
                outs[node] = free[0] if free else graph.placeholder(f"scratch{len(holders)}")
            holders[outs[node]] = node
        node.target, node.kwargs = _with_out(node), {**node.kwargs, "out": outs[node]}
    return [value_of(held).dtype for held in reversed(holders.values())]
