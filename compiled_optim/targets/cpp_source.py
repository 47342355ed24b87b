"""Prints a kernel as C++. Every identifier is generated, so no text of the user's reaches the source."""

import itertools
import math
import sys
from collections.abc import Callable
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
    torch.bfloat16: "uint32_t",
    torch.float16: "float",
    torch.float8_e4m3fn: "uint32_t",
    torch.int32: "int32_t",
    torch.int16: "int32_t",
    torch.bool: "bool",
}
_POINTEES = {
    torch.bfloat16: "uint16_t",
    torch.float16: "uint16_t",
    torch.float8_e4m3fn: "uint8_t",
    torch.int16: "int16_t",
}
# Unsigned, so that the bits of a NaN, whose result is discarded, cannot overflow.
_WRAPPING = ("add", "sub", "mul")
_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "logical_and": "&", "logical_or": "|"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
    **{"bitwise_and": "&", "__and__": "&", "bitwise_right_shift": ">>", "__rshift__": ">>"},
}
# `{f}` is the suffix of the C function for the node's dtype.
_EXPRESSIONS = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()},
    **{
        name: f"__builtin_{name}{{f}}({{0}})"
        for name in ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "floor")
    },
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
    printer = _Printer(kernel)
    lines = printer.prologue()
    for index, dtype in enumerate(printer.dtypes):
        pointer = f"{_POINTEES.get(dtype, _TYPES[dtype])}*"
        lines.append(f"{pointer} __restrict t{index} = ({pointer})tensors[{index}] + begin;")
    peaks = range(len(kernel.peak_nodes))
    lines += [f"int32_t peak{k} = 0;" for k in peaks]
    lines += ["const int64_t size = end - begin;", "const uint32_t first = begin;", *printer.loops()]
    lines += [f"raise_peak(peaks + tensors.index * {len(peaks)} + {k}, peak{k});" for k in peaks]
    signature = (
        "void update(const double* sets, int set, Row tensors, int64_t begin, int64_t end, int32_t* peaks)"
    )
    return "\n".join([header("cpp_runtime.h"), header("cpp_step.h"), *_block(signature, lines), ""])


def header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _block(opening: str, lines: list[str]) -> list[str]:
    return [f"{opening} {{", *(f"  {line}" for line in lines), "}"]


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self.dtypes = [value_of(node).dtype for node in kernel.operand_nodes]
        self._kernel = kernel
        self._names: dict[Node, str] = {}
        self._numbers = itertools.count()
        self._in_pairs = set(self.dtypes) == {torch.bfloat16} and sys.byteorder == "little"

    def prologue(self) -> list[str]:
        graph = self._kernel.prologue.graph
        lines = [f"const double* scalars = sets + {len(self._kernel.scalars)} * set;"]
        lines += [
            self._define(n, f"plain_nan(scalars[{i}])")
            for i, n in enumerate(graph.find_nodes(op="placeholder"))
        ]
        lines += [self._define(n, self._expression(n)) for n in graph.nodes if n.op == "call_function"]
        results: Any = graph.output_node().args[0]
        for node, result in zip(self._kernel.coefficient_nodes, results, strict=True):
            self._names[node] = self._names[result]
        return lines

    def loops(self) -> list[str]:
        if self._in_pairs:
            last = ["const int64_t i = size - 1;", *self._single("i")]
            return self._simd("size / 2", self._pair()) + _block("if (size % 2)", last)
        tiled = [index for index, dtype in enumerate(self.dtypes) if dtype == torch.float16]
        if not tiled:
            return self._simd("size", self._single("i"))
        stored = {node.args[0] for node in self._kernel.body.graph.nodes if op_name(node) == "copy_"}
        lines = ["const int64_t count = size - at < TILE ? size - at : TILE;"]
        lines += [f"alignas(64) float tile{k}[TILE]; load_tile(tile{k}, t{k} + at, count);" for k in tiled]
        lines += self._simd("count", self._single("at + i"))
        lines += [
            f"store_tile(tile{k}, t{k} + at, count);"
            for k in tiled
            if self._kernel.operand_nodes[k] in stored
        ]
        return _block("for (int64_t at = 0; at < size; at += TILE)", lines)

    def _simd(self, count: str, lines: list[str]) -> list[str]:
        reductions = "".join(f" reduction(max : peak{k})" for k in range(len(self._kernel.peak_nodes)))
        return [f"#pragma omp simd{reductions}", *_block(f"for (int64_t i = 0; i < {count}; ++i)", lines)]

    def _single(self, index: str) -> list[str]:
        places = [
            f"tile{k}[i]" if d == torch.float16 else f"t{k}[{index}]" for k, d in enumerate(self.dtypes)
        ]
        upper = [dtype == torch.bfloat16 for dtype in self.dtypes]
        lines, stores = self._element(
            lambda k: f"uint32_t({places[k]}) << 16" if upper[k] else places[k], index
        )
        return lines + [
            f"{places[k]} = {value}{' >> 16' if upper[k] else ''};" for k, value in stores.items()
        ]

    def _pair(self) -> list[str]:
        first, low = self._element(lambda k: f"((Pair*)t{k})[i] << 16", "2 * i")
        second, high = self._element(lambda k: f"((Pair*)t{k})[i]", "2 * i + 1")
        return (
            first + second + [f"((Pair*)t{k})[i] = {low[k]} >> 16 | ({high[k]} & 0xffff0000u);" for k in low]
        )

    def _element(self, load: Callable[[int], str], index: str) -> tuple[list[str], dict[int, str]]:
        """The body for one element, and the value to store in each written operand."""
        operands, stores = self._kernel.operand_nodes, {}
        lines = [self._define(node, load(k)) for k, node in enumerate(operands)]
        if self._kernel.position_node is not None:
            lines.append(self._define(self._kernel.position_node, f"first + uint32_t({index})"))
        for node in self._kernel.body.graph.nodes:
            if op_name(node) == "copy_":
                stores[operands.index(node.args[0])] = self._names[node.args[1]]
            elif node.op == "call_function":
                lines.append(self._define(node, self._expression(node)))
        for k, node in enumerate(self._kernel.peak_nodes):
            lines.append(f"peak{k} = maximum(peak{k}, int32_t(bits_of({self._names[node]})));")
        return lines, stores

    def _define(self, node: Node, expression: str) -> str:
        self._names[node] = f"v{next(self._numbers)}"
        return f"const {_TYPES[value_of(node).dtype]} {self._names[node]} = {expression};"

    def _expression(self, node: Any) -> str:
        name, dtype = op_name(node), value_of(node).dtype
        if name == "scalar_tensor":
            return self._narrowed(_literal(float(node.args[0])), dtype)
        if name == "_to_copy":
            return self._narrowed(self._widened(node.args[0]), dtype)
        if node.target is torch.ops.aten.view.dtype:
            return f"{'bits_of' if dtype == torch.int32 else 'float_of'}({self._names[node.args[0]]})"
        has_float_constant = any(not isinstance(a, Node | int) for a in node.args)
        if name not in _EXPRESSIONS or has_float_constant or node.kwargs.keys() - {"memory_format"}:
            raise TargetError(f"the cpu target has no code for {node.target}")
        arguments = [self._names[a] if isinstance(a, Node) else f"({int(a)})" for a in node.args]
        if dtype == torch.int32 and name in _WRAPPING:
            arguments = [f"uint32_t({argument})" for argument in arguments]
        return _EXPRESSIONS[name].format(*arguments, f="f" if dtype == torch.float32 else "")

    def _widened(self, node: Node) -> str:
        name, dtype = self._names[node], value_of(node).dtype
        if dtype == torch.float16 and node not in self._kernel.operand_nodes:
            return f"from_float16(to_float16({name}))"
        if dtype == torch.float8_e4m3fn:
            return f"from_float8({name})"
        return f"from_bfloat16({name})" if dtype == torch.bfloat16 else name

    def _narrowed(self, expression: str, dtype: torch.dtype) -> str:
        if dtype == torch.float8_e4m3fn:
            return f"to_float8({expression})"
        if dtype != torch.bfloat16:
            return f"{_TYPES[dtype]}({expression})"
        # A NaN has the bits of an operand or a scalar, or the hardware's own. In pairs, all are plain.
        return (
            f"to_bfloat16({expression})" if self._in_pairs else f"to_bfloat16(plain_nan(float({expression})))"
        )


def _literal(value: float) -> str:
    if math.isnan(value):
        return '__builtin_nan("")'
    return repr(value).replace("inf", "__builtin_inf()")
