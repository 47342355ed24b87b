"""Prints a kernel as C++. Every identifier is generated, so no text of the user's reaches the source."""

import math
from importlib import resources
from typing import Any

import torch
from torch.fx import Node

from compiled_optim.kernel.update import Kernel
from compiled_optim.passes.nodes import op_name, value_of
from compiled_optim.targets.target import TargetError

_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.bfloat16: "uint16_t",
    torch.float16: "uint16_t",
    torch.bool: "bool",
}
_NARROW = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "logical_and": "&", "logical_or": "|"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
}
# `{f}` is the suffix of the C function for the node's dtype.
_EXPRESSIONS = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()},
    **{name: f"__builtin_{name}{{f}}({{0}})" for name in ("sqrt", "exp", "expm1", "log", "log1p", "tanh")},
    "neg": "-{0}",
    "abs": "__builtin_fabs{f}({0})",
    "sign": "{0} > 0 ? 1.0{f} : {0} < 0 ? -1.0{f} : 0.0{f}",
    "rsqrt": "1 / __builtin_sqrt{f}({0})",
    "reciprocal": "1 / {0}",
    "pow": "__builtin_pow{f}({0}, {1})",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "logical_not": "!{0}",
    "where": "{0} ? {1} : {2}",
    "clone": "{0}",
    "copy": "{1}",
}


def print_kernel(kernel: Kernel) -> str:
    names: dict[Node, str] = {}

    def define(node: Node, expression: str) -> str:
        names[node] = f"v{len(names)}"
        return f"const {_TYPES[value_of(node).dtype]} {names[node]} = {expression};"

    def compute(node: Any) -> str:
        if op_name(node) == "copy_":
            return f"t{kernel.operand_nodes.index(node.args[0])}[i] = {names[node.args[1]]};"
        return define(node, _expression(node, names))

    prologue = kernel.prologue.graph
    before = [define(node, f"scalars[{i}]") for i, node in enumerate(prologue.find_nodes(op="placeholder"))]
    before += [compute(node) for node in prologue.nodes if node.op == "call_function"]
    results: Any = prologue.output_node().args[0]
    before += [
        define(node, names[result]) for node, result in zip(kernel.coefficient_nodes, results, strict=True)
    ]
    for index, node in enumerate(kernel.operand_nodes):
        pointer = f"{_TYPES[value_of(node).dtype]}*"
        before.append(f"{pointer} __restrict t{index} = ({pointer})tensors[{index}];")

    loop = [define(node, f"t{index}[i]") for index, node in enumerate(kernel.operand_nodes)]
    loop += [compute(node) for node in kernel.body.graph.nodes if node.op == "call_function"]
    return "\n".join(
        [
            resources.files(__package__).joinpath("cpp_runtime.h").read_text(encoding="utf-8"),
            "void update(Columns<double> scalars, Columns<void*> tensors, int64_t begin, int64_t end) {",
            *(f"  {line}" for line in before),
            "#pragma omp simd",
            "  for (int64_t i = begin; i < end; ++i) {",
            *(f"    {line}" for line in loop),
            "  }",
            "}\n",
        ]
    )


def _expression(node: Any, names: dict[Node, str]) -> str:
    name, dtype = op_name(node), value_of(node).dtype
    if name == "scalar_tensor":
        return _cast(_literal(float(node.args[0])), torch.float64, dtype)
    if name == "_to_copy":
        return _cast(names[node.args[0]], value_of(node.args[0]).dtype, dtype)
    if name not in _EXPRESSIONS:
        raise TargetError(f"the cpu target has no code for {node.target}")
    return _EXPRESSIONS[name].format(*(names[a] for a in node.args), f="f" if dtype == torch.float32 else "")


def _cast(expression: str, source: torch.dtype, dtype: torch.dtype) -> str:
    if source in _NARROW:
        expression = f"from_{_NARROW[source]}({expression})"
    return f"to_{_NARROW[dtype]}({expression})" if dtype in _NARROW else f"{_TYPES[dtype]}({expression})"


def _literal(value: float) -> str:
    if math.isnan(value):
        return '__builtin_nan("")'
    return repr(value).replace("inf", "__builtin_inf()")
