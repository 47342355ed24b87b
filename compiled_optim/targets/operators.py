"""What the printers of C++ and of Triton share: the ops that both spell alike, and those they refuse."""

from collections.abc import Container
from typing import Any

import torch
from torch.fx import Node

from compiled_optim.passes.analysis.nodes import op_name
from compiled_optim.targets.base import TargetError

BIT_CAST = torch.ops.aten.view.dtype
ARITHMETIC = {"add": "+", "sub": "-", "mul": "*"}
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_INFIX = {
    **ARITHMETIC,
    **{"div": "/", "logical_and": "&", "logical_or": "|", "bitwise_or": "|", "__or__": "|"},
    **{"bitwise_and": "&", "__and__": "&", "bitwise_right_shift": ">>", "__rshift__": ">>"},
}
# Each language defines the functions that these call.
EXPRESSIONS = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()},
    **{name: f"each_{name}({{0}})" for name in ("exp", "expm1", "log", "log1p", "tanh")},
    "sign": "sign({0})",
    "remainder": "each_remainder({0}, {1})",
    "pow": "each_pow({0}, {1})",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "logical_not": "~{0}",
    "bitwise_not": "~{0}",
    "clone": "{0}",
    "copy": "{1}",
}


def arguments_of(node: Any, names: dict[Node, str], known: Container[str], target: str) -> list[str]:
    """An op's arguments as source text: generated names and integers, and never a text of the user's."""
    has_other_constant = any(not isinstance(a, Node | int) for a in node.args)
    if op_name(node) not in known or has_other_constant or node.kwargs.keys() - {"memory_format"}:
        raise TargetError(f"the {target} target has no code for {node.target}")
    return [names[a] if isinstance(a, Node) else f"({int(a)})" for a in node.args]
