"""Prints a kernel as C++. Every identifier is generated, so no text of the user's reaches the source."""

import itertools
import math
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from compiled_optim.ir.kernel import Kernel, KernelKey
from compiled_optim.ir.whole_ops import BLOCK, block_max, spread_blocks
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


_STORE_INTS = "store_ints({0}, {1})"
_TYPES = {
    torch.float64: _Type("Doubles", "double", "load<Doubles>({0})"),
    torch.float32: _Type("Floats", "float", "load<Floats>({0})"),
    torch.bfloat16: _coded("bfloat16", "uint16_t"),
    torch.float16: _Type(
        "Floats", "uint16_t", "load_float16({0})", "store_float16({0}, {1})", "through_float16({0})"
    ),
    torch.float8_e4m3fn: _coded("float8", "uint8_t")._replace(load="load_float8({0})"),
    torch.int16: _Type("Ints", "int16_t", "load_ints({0})", _STORE_INTS),
    torch.uint8: _Type("Ints", "uint8_t"),
    # Formulas use it only for its bits.
    torch.int8: _Type("Ints", "uint8_t", "load_ints({0})", _STORE_INTS),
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
_SIGNATURE = "void update(const double* sets, int set, Row tensors, int64_t begin, int64_t end)"


def with_runtime(name: str, widest: int) -> str:
    """A header, after `one::` for scalars and `many::` for a register of values of `widest` bytes."""
    parts = [header("runtime.h")]
    for namespace, lanes in (("one", "1"), ("many", f"(REGISTER_BYTES / {widest})")):
        parts += [
            "#undef LANES",
            f"#define LANES {lanes}",
            f"namespace {namespace} {{",
            header("lanes.h"),
            "}",
        ]
    return "\n".join([*parts, header(name), ""])


def may_reorder(key: KernelKey) -> bool:
    """Whether the compiler should reorder the kernel's instructions.

    On Zen 5 that costs 8-bit state up to 10%, except that int8 gains 3% with AVX2.
    """
    if torch.int8 in key.dtypes:
        return torch.backends.cpu.get_cpu_capability() != "AVX512"
    return torch.float8_e4m3fn not in key.dtypes


def header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def code_block(opening: str, lines: list[str]) -> list[str]:
    return [f"{opening} {{".lstrip(), *(f"  {line}" for line in lines), "}"]


def type_of(node: Node) -> _Type:
    if (dtype := value_of(node).dtype) not in _TYPES:
        raise TargetError(f"the cpu target has no code for {dtype}")
    return _TYPES[dtype]


class Printer:
    """Prints an element-wise kernel, as `update` for step.h."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._operands = kernel, kernel.operand_nodes
        self._names: dict[Node, str] = {}
        self._numbers = itertools.count()
        calls = [node for node in kernel.body.graph.nodes if node.op == "call_function"]
        self._scalar_calls = [node for node in calls if is_scalar(node)]
        self._stores = [node for node in calls if op_name(node) == "copy_"]
        self._calls = [node for node in calls if not is_scalar(node) and node not in self._stores]
        self._paired = all(value_of(n).dtype in (torch.bfloat16, torch.int16) for n in self._operands)
        # Values that are the same throughout a block. With any, a round is a block, in arrays of vectors.
        self._per_block = set(kernel.blocked_nodes)
        for node in self._calls:
            tensors = {argument for argument in node.all_input_nodes if not is_scalar(argument)}
            if node.target in (block_max.op, spread_blocks.op) or (tensors and tensors <= self._per_block):
                self._per_block.add(node)
        # The operands that the loop walks, by their number.
        self._walked = {k: node for k, node in enumerate(self._operands) if node not in self._per_block}
        nodes = [node for node in kernel.body.graph.nodes if node.op != "output" and not is_scalar(node)]
        self.widest = max(4, *(value_of(node).dtype.itemsize for node in nodes))
        # Two fp64 vectors are too little work for a round that only reads them, as the gradient norm's does.
        vectors = 4 if self.widest == 8 and len(self._operands) == 1 and not self._stores else 2
        self._parts = ["part"] if self._per_block else list(map(str, range(vectors)))
        is_blocked = int(bool(self._per_block))
        self.blocks = f"const int BLOCK = {BLOCK}, IS_BLOCKED = {is_blocked}, VECTORS = {vectors};"

    def source(self) -> str:
        lines = [f"const double* scalars = sets + {len(self._kernel.scalars)} * set;", *self._coefficients()]
        lines += ["using namespace many;", *self._open(self._walked), *self._piece()]
        headers = with_runtime("operands.h", self.widest), header("step.h"), header("pairs.h")
        return "\n".join([self.blocks, *headers, *code_block(_SIGNATURE, lines), ""])

    def _open(self, nodes: dict[int, Node]) -> list[str]:
        return [
            f"Operand<{type_of(n).memory}> o{k}(tensors[{k}], {self._bounds(k)});" for k, n in nodes.items()
        ]

    def _bounds(self, k: int) -> str:
        return "begin, end"

    def _results(self, part: str, names: dict[Node, str]) -> list[str]:
        return []

    def _coefficients(self) -> list[str]:
        """Works out the scalars, and then spreads those that the loop reads over all lanes."""
        graph = self._kernel.prologue.graph
        lines = ["using namespace one;"]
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
            declarations.append(f"many::{type_of(node).register} c{index};")
            lines.append(f"c{index} = many::splat<many::{type_of(node).register}>({self._names[node]}[0]);")
            self._names[node] = f"c{index}"
        return declarations + code_block("", lines)

    def _piece(self, before: Sequence[str] = (), after: Sequence[str] = ()) -> list[str]:
        """The loop from `begin` to `end`: whole rounds, then a padded one. Both get the extra lines."""
        lines = [
            f"{type_of(node).memory}* __restrict t{k} = is_tail ? o{k}.padded() : o{k}.data;"
            for k, node in self._walked.items()
        ]
        for node in self._kernel.blocked_nodes:
            k, memory = self._operands.index(node), type_of(node).memory
            lines.append(
                f"{memory}* __restrict t{k} = ({memory}*)tensors[{k}] + (begin + is_tail * whole) / BLOCK;"
            )
        lanes = "lane_numbers() * LANE_STEP" if self._paired else "lane_numbers()"
        lines += [
            *before,
            "const int live = is_tail ? left : STRIDE;",
            "const int64_t count = is_tail ? STRIDE : whole;",
            f"Bits position = (Bits){lanes} + uint32_t(begin + is_tail * whole);",
            *code_block("for (int64_t i = 0; i < count; i += STRIDE, position += STRIDE)", self._round()),
        ]
        written = [node.args[0] for node in self._stores]
        lines += [f"if (is_tail) o{k}.write_back();" for k, node in self._walked.items() if node in written]
        sizes = "const int64_t left = (end - begin) % STRIDE, whole = end - begin - left;"
        return [
            sizes,
            *code_block("for (int is_tail = 0; is_tail <= (left != 0); ++is_tail)", [*lines, *after]),
        ]

    def _round(self) -> list[str]:
        """One round of the loop.

        It interleaves several vectors, since one's chain outruns the CPU's lookahead.
        """
        bodies, names = zip(*((self._body(part), dict(self._names)) for part in self._parts), strict=True)
        lines = [f"prefetch(t{k} + i);" for k in self._walked]
        lines += [line for alike in zip(*bodies, strict=True) for line in alike]
        for part, part_names in zip(self._parts, names, strict=True):
            lines += map(self._for_parts, self._results(part, part_names))
        return lines + [line for node in self._stores for line in self._store(node, names)]

    def _for_parts(self, statement: str) -> str:
        return f"EACH_PART {statement}" if self._per_block else statement

    def _body(self, part: str) -> list[str]:
        lines = [self._define_lanes(node, self._load(k, node, part)) for k, node in enumerate(self._operands)]
        if self._kernel.position_node is not None:
            offset = f"{part} * {'PART_STEP' if self._paired else 'LANES'}"
            lines.append(self._define_lanes(self._kernel.position_node, f"(Ints)(position + {offset})"))
        return lines + [self._define_lanes(node, self._expression(node)) for node in self._calls]

    def _load(self, k: int, node: Node, part: str) -> str:
        if node in self._per_block:
            return f"splat<Ints>(int32_t(t{k}[i / BLOCK]))"
        if self._paired:
            return _FROM_BITS.get(value_of(node).dtype, "{0}").format(f"load_part(t{k} + i, {part})")
        return type_of(node).load.format(f"t{k} + i + {part} * LANES")

    def _store(self, node: Any, names: Sequence[dict[Node, str]]) -> list[str]:
        place, value = f"t{self._operands.index(node.args[0])} + i", node.args[1]
        store = type_of(value).store
        if node.args[0] in self._per_block:
            return [f"*({place} / BLOCK) = {names[0][value]}[0];"]
        if value.target is BIT_CAST and value_of(value).itemsize < 4:  # Its bits are already there.
            value = value.args[0]
            place, store = f"({type_of(value).memory}*){place}", _STORE_INTS
        if self._paired:
            stored = [part_names[n] for n in (value, *_truncated_from(value)) for part_names in names]
            return [f"store_parts({place}, {', '.join(stored)});"]
        if self._per_block and store == _STORE_INTS and value not in self._per_block and not is_scalar(value):
            return [f"store_block({place}, {names[0][value].removesuffix('[part]')});"]
        pairs = zip(self._parts, names, strict=True)
        return [
            self._for_parts(f"{store.format(f'{place} + {part} * LANES', part_names[value])};")
            for part, part_names in pairs
        ]

    def _define(self, node: Node, expression: str) -> str:
        self._names[node] = f"v{next(self._numbers)}"
        return f"const {type_of(node).register} {self._names[node]} = {expression};"

    def _define_lanes(self, node: Node, expression: str) -> str:
        if not self._per_block or node in self._per_block:
            return self._define(node, expression)
        name = f"v{next(self._numbers)}"
        self._names[node] = f"{name}[part]"
        return f"{type_of(node).register} {name}[STRIDE / LANES]; EACH_PART {name}[part] = {expression};"

    def _expression(self, node: Any) -> str:
        name, dtype, register = op_name(node), value_of(node).dtype, type_of(node).register
        if node.target is spread_blocks.op:
            return self._names[node.args[0]]
        if node.target is block_max.op:
            return f"block_max({self._names[node.args[0]].removesuffix('[part]')}, live)"
        if name == "scalar_tensor":
            return self._converted(f"Doubles{{{_literal(float(node.args[0]))}}}", torch.float64, node)
        if name == "_to_copy":
            source = node.args[0]
            value = (
                self._names[source]
                if source in self._operands
                else type_of(source).rounded.format(self._names[source])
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
        return f"convert<{type_of(node).register}>({'-' if source == torch.bool else ''}{value})"


def _truncated_from(value: Any) -> tuple[Node, ...]:
    """`bits` and `original`, if the value is the integer that `bfloat16_of` makes of them."""
    is_narrowed = op_name(value) == "_to_copy" and value_of(value).dtype == torch.int16
    if not is_narrowed or op_name(value.args[0]) != "where":
        return ()
    is_nan, _, shifted = value.args[0].args
    if (op_name(is_nan), op_name(shifted)) != ("ne", "__rshift__") or is_scalar(is_nan) or is_scalar(shifted):
        return ()
    (original, other), (bits, shift) = is_nan.args, shifted.args
    is_fp32 = value_of(original).dtype == torch.float32
    return (bits, original) if original is other and is_fp32 and shift == 16 else ()


def _literal(value: float) -> str:
    if math.isnan(value):
        return '__builtin_nan("")'
    return repr(value).replace("inf", "__builtin_inf()")
