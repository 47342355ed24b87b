"""Prints a kernel as C++. Every identifier is generated, so no text of the user's reaches the source."""

import itertools
import math
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from compiled_optim.ir.kernel import Kernel
from compiled_optim.passes.analysis.nodes import is_scalar, op_name, value_of
from compiled_optim.targets.base import TargetError
from compiled_optim.targets.operators import ARITHMETIC, BIT_CAST, COMPARISONS, EXPRESSIONS, arguments_of


class _Type(NamedTuple):
    """In registers, a narrow float is an fp32 value that is rounded when it is widened or stored."""

    register: str
    memory: str = ""
    load: str = ""
    store: str = "store({0}, {1})"
    rounded: str = "{0}"


def _coded(name: str, memory: str) -> _Type:
    load, store = f"from_{name}(load_ints({{0}}))", f"store_ints({{0}}, to_{name}({{1}}))"
    return _Type("Floats", memory, load, store, f"from_{name}(to_{name}({{0}}))")


_TYPES = {
    torch.float64: _Type("Doubles", "double", "load<Doubles>({0})"),
    torch.float32: _Type("Floats", "float", "load<Floats>({0})"),
    torch.bfloat16: _coded("bfloat16", "uint16_t"),
    torch.float16: _Type(
        "Floats", "uint16_t", "load_float16({0})", "store_float16({0}, {1})", "through_float16({0})"
    ),
    torch.float8_e4m3fn: _coded("float8", "uint8_t")._replace(load="load_float8({0})"),
    torch.int16: _Type("Ints", "int16_t", "load_ints({0})", "store_ints({0}, {1})"),
    torch.uint8: _Type("Ints", "uint8_t"),
    torch.int32: _Type("Ints"),
    torch.bool: _Type("Ints"),
}
_EXPRESSIONS = {
    **EXPRESSIONS,
    **{name: f"mask_of({{0}} {symbol} {{1}})" for name, symbol in COMPARISONS.items()},
    "neg": "-{0}",
    "abs": "magnitude({0})",
    "floor": "each_floor({0})",
    "sqrt": "root({0})",
    "rsqrt": "1 / root({0})",
    "reciprocal": "1 / {0}",
    "where": "select({0}, {1}, {2})",
}
_FROM_BITS = {
    torch.bfloat16: "from_bfloat16({0})",
    torch.float16: "from_float16({0})",
    torch.float8_e4m3fn: "from_float8({0})",
}
_SIGNATURE = (
    "void update(const double* sets, int set, Row tensors, int64_t begin, int64_t end, int32_t* amax)"
)


def print_kernel(kernel: Kernel) -> str:
    nodes = [node for node in kernel.body.graph.nodes if node.op != "output" and not is_scalar(node)]
    widest = max(4, *(value_of(node).dtype.itemsize for node in nodes))
    update = _block(_SIGNATURE, _Printer(kernel).lines())
    return with_runtime("step.h", widest) + "\n".join([_text("pairs.h"), *update, ""])


def with_runtime(header: str, widest: int) -> str:
    """`header`, after `one::` for scalars and `many::` for a register of values of `widest` bytes."""
    parts = [_text("runtime.h")]
    for namespace, lanes in (("one", "1"), ("many", f"(REGISTER_BYTES / {widest})")):
        parts += [
            "#undef LANES",
            f"#define LANES {lanes}",
            f"namespace {namespace} {{",
            _text("lanes.h"),
            "}",
        ]
    return "\n".join([*parts, _text(header), ""])


def _text(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _block(opening: str, lines: list[str]) -> list[str]:
    return [f"{opening} {{".lstrip(), *(f"  {line}" for line in lines), "}"]


def _type(node: Node) -> _Type:
    if (dtype := value_of(node).dtype) not in _TYPES:
        raise TargetError(f"the cpu target has no code for {dtype}")
    return _TYPES[dtype]


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._operands = kernel, kernel.operand_nodes
        self._names: dict[Node, str] = {}
        self._numbers = itertools.count()
        calls = [node for node in kernel.body.graph.nodes if node.op == "call_function"]
        self._scalar_calls = [node for node in calls if is_scalar(node)]
        self._stores = [node for node in calls if op_name(node) == "copy_"]
        self._calls = [node for node in calls if not is_scalar(node) and node not in self._stores]
        self._paired = all(value_of(n).dtype in (torch.bfloat16, torch.int16) for n in self._operands)

    def lines(self) -> list[str]:
        amax = range(len(self._kernel.amax_nodes))
        lines = self._coefficients()
        lines += ["using namespace many;", *(f"Ints amax{k} = {{}};" for k in amax)]
        lines += [
            f"Operand<{_type(n).memory}> o{k}(tensors[{k}], begin, end);"
            for k, n in enumerate(self._operands)
        ]
        lines += _block("for (int is_tail = 0; is_tail <= (o0.left != 0); ++is_tail)", self._loop())
        return lines + [f"raise_amax(amax + tensors.index * {len(amax)} + {k}, amax{k});" for k in amax]

    def _coefficients(self) -> list[str]:
        """Works out the scalars, and then spreads those that the loop reads over all lanes."""
        graph = self._kernel.prologue.graph
        lines = ["using namespace one;", f"const double* scalars = sets + {len(self._kernel.scalars)} * set;"]
        lines += [
            self._define(n, f"{{scalars[{i}]}}") for i, n in enumerate(graph.find_nodes(op="placeholder"))
        ]
        lines += [self._define(n, self._expression(n)) for n in graph.nodes if n.op == "call_function"]
        results: Any = graph.output_node().args[0]
        self._names.update(
            zip(self._kernel.coefficient_nodes, map(self._names.__getitem__, results), strict=True)
        )
        lines += [self._define(node, self._expression(node)) for node in self._scalar_calls]

        declarations = []
        readers = (*self._calls, *self._stores)
        read = dict.fromkeys(a for node in readers for a in node.all_input_nodes if is_scalar(a))
        for index, node in enumerate(read):
            declarations.append(f"many::{_type(node).register} c{index};")
            lines.append(f"c{index} = many::splat<many::{_type(node).register}>({self._names[node]}[0]);")
            self._names[node] = f"c{index}"
        return declarations + _block("", lines)

    def _loop(self) -> list[str]:
        lines = [
            f"{_type(node).memory}* __restrict t{k} = is_tail ? o{k}.padded() : o{k}.data;"
            for k, node in enumerate(self._operands)
        ]
        lanes = "lane_numbers() * LANE_STEP" if self._paired else "lane_numbers()"
        lines += [
            "const int64_t count = is_tail ? STRIDE : o0.whole;",
            f"Bits position = (Bits){lanes} + uint32_t(begin + is_tail * o0.whole);",
            *_block("for (int64_t i = 0; i < count; i += STRIDE, position += STRIDE)", self._interleaved()),
        ]
        written = [self._operands.index(node.args[0]) for node in self._stores]
        return lines + [f"if (is_tail) o{k}.write_back();" for k in written]

    def _interleaved(self) -> list[str]:
        """One vector's chain is longer than the processor can look ahead, so it gets two at once."""
        bodies, names = zip(*((self._body(part), dict(self._names)) for part in range(2)), strict=True)
        lines = [f"prefetch(t{k} + i);" for k in range(len(self._operands))]
        lines += [line for pair in zip(*bodies, strict=True) for line in pair]
        return lines + [line for node in self._stores for line in self._store(node, names)]

    def _body(self, part: int) -> list[str]:
        lines = []
        for k, node in enumerate(self._operands):
            load = _type(node).load.format(f"t{k} + i + {part} * LANES")
            if self._paired:
                load = _FROM_BITS.get(value_of(node).dtype, "{0}").format(f"load_part(t{k} + i, {part})")
            lines.append(self._define(node, load))
        if self._kernel.position_node is not None:
            offset = f"{part} * {'PART_STEP' if self._paired else 'LANES'}"
            lines.append(self._define(self._kernel.position_node, f"(Ints)(position + {offset})"))
        lines += [self._define(node, self._expression(node)) for node in self._calls]
        amax = enumerate(self._kernel.amax_nodes)
        return lines + [f"amax{k} = maximum(amax{k}, (Ints){self._names[node]});" for k, node in amax]

    def _store(self, node: Any, names: Sequence[dict[Node, str]]) -> list[str]:
        place, value = f"t{self._operands.index(node.args[0])} + i", node.args[1]
        store = _type(value).store
        if value.target is BIT_CAST and value_of(value).itemsize < 4:  # Its bits are already there.
            value = value.args[0]
            place, store = f"({_type(value).memory}*){place}", "store_ints({0}, {1})"
        if self._paired:
            return [f"store_parts({place}, {names[0][value]}, {names[1][value]});"]
        return [f"{store.format(f'{place} + {part} * LANES', names[part][value])};" for part in range(2)]

    def _define(self, node: Node, expression: str) -> str:
        self._names[node] = f"v{next(self._numbers)}"
        return f"const {_type(node).register} {self._names[node]} = {expression};"

    def _expression(self, node: Any) -> str:
        name, dtype, register = op_name(node), value_of(node).dtype, _type(node).register
        if name == "scalar_tensor":
            return self._converted(f"Doubles{{{_literal(float(node.args[0]))}}}", torch.float64, node)
        if name == "_to_copy":
            source = node.args[0]
            value = (
                self._names[source]
                if source in self._operands
                else _type(source).rounded.format(self._names[source])
            )
            return self._converted(value, value_of(source).dtype, node)
        if node.target is BIT_CAST and dtype.itemsize == value_of(node.args[0]).itemsize:
            return _FROM_BITS.get(dtype, f"({register}){{0}}").format(self._names[node.args[0]])
        arguments = arguments_of(node, self._names, _EXPRESSIONS, "cpu")
        if dtype == torch.int32 and name in ARITHMETIC:
            # Unsigned, so that the bits of a NaN, whose result is discarded, cannot overflow.
            return (
                f"(Ints)({_EXPRESSIONS[str(name)].format(*(f'(Bits)({a} + Ints{{}})' for a in arguments))})"
            )
        return _EXPRESSIONS[str(name)].format(*arguments)

    def _converted(self, value: str, source: torch.dtype, node: Node) -> str:
        if value_of(node).dtype == torch.bool:
            return f"mask_of({value} != 0)"
        return f"convert<{_type(node).register}>({'-' if source == torch.bool else ''}{value})"


def _literal(value: float) -> str:
    if math.isnan(value):
        return '__builtin_nan("")'
    return repr(value).replace("inf", "__builtin_inf()")
