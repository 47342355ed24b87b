"""Runs a prologue on Python's floats. For a few rows of scalars, torch's ops take twenty times as long."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from compiled_optim.passes.analysis.nodes import dtype_of, op_name


def _rsqrt(value: float) -> float:
    return 1 / math.sqrt(value)


def _where(condition: bool, chosen: float, other: float) -> float:
    return chosen if condition else other


# Each gives torch's result, or raises where torch would turn finite numbers into inf or NaN.
_FUNCTIONS: dict[str | None, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(math, name) for name in ("sqrt", "pow", "log", "exp", "expm1")},
    **{"div": operator.truediv, "rsqrt": _rsqrt, "where": _where},
}


def on_floats(prologue: GraphModule, rows: Sequence[Sequence[Any]]) -> list[Sequence[float]] | None:
    """Each row's results, before they are rounded to fp32. None if torch has to work them out."""
    function = _translated(prologue)
    if function is None or any(type(value) is not float for row in rows for value in row):
        return None
    try:
        return [function(*row) for row in rows]
    except (ArithmeticError, ValueError):
        return None


@functools.cache
def _translated(prologue: GraphModule) -> Callable[..., Any] | None:
    graph, values = Graph(), dict[Any, Any]()
    for node in prologue.graph.nodes:
        name, arguments = op_name(node), [values[a] if isinstance(a, Node) else a for a in node.args]
        if node.op == "placeholder":
            values[node] = graph.placeholder(node.name)
        elif node.op == "output":
            graph.output([values[result] for result in node.args[0]])
        elif name == "_to_copy" and dtype_of(node) == torch.float32 and _is_only_returned(node):
            values[node] = arguments[0]
        elif name == "scalar_tensor" and dtype_of(node) == torch.float64:
            values[node] = float(arguments[0])
        elif name in _FUNCTIONS and not node.kwargs and _works_in_fp64(node):
            values[node] = graph.call_function(_FUNCTIONS[name], tuple(arguments))
        else:
            return None
    return GraphModule({}, graph).forward


def _is_only_returned(node: Node) -> bool:
    return all(user.op == "output" for user in node.users)


def _works_in_fp64(node: Node) -> bool:
    """Whether all operands are fp64. Python would add two masks as numbers, where torch takes their `or`."""
    operands = node.args[1:] if op_name(node) == "where" else node.args
    return all(isinstance(operand, Node) and dtype_of(operand) == torch.float64 for operand in operands)
