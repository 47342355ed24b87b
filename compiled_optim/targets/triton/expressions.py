"""Prints a graph's ops as lines of Triton. Every identifier is generated."""

import ctypes
import itertools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from compiled_optim.ir.kernel import Kernel
from compiled_optim.ir.stages import Result
from compiled_optim.ir.whole_ops import BLOCK, block_max, spread_blocks
from compiled_optim.passes.analysis.nodes import is_scalar, op_name, value_of
from compiled_optim.targets import operators
from compiled_optim.targets.base import TargetError
from compiled_optim.targets.operators import BIT_CAST, COMPARISONS, arguments_of

# Eight elements a thread make 128-bit loads of 16-bit tensors.
PER_THREAD = 8


class Type(NamedTuple):
    """In registers, a narrow float is an fp32 value that is rounded when it is widened or stored."""

    register: str
    memory: str
    load: str = "{0}"
    store: str = "{0}"

    def pointer(self, address: str) -> str:
        return f"({address}).to(tl.pointer_type({self.memory}))"


def _coded(name: str, memory: str) -> Type:
    return Type("tl.float32", memory, f"from_{name}({{0}})", f"to_{name}({{0}})")


def _integer(memory: str) -> Type:
    return Type("tl.int32", memory, "{0}.to(tl.int32)", f"{{0}}.to({memory})")


TYPES = {
    torch.float64: Type("tl.float64", "tl.float64"),
    torch.float32: Type("tl.float32", "tl.float32"),
    torch.bfloat16: _coded("bfloat16", "tl.int16"),
    torch.float16: _coded("float16", "tl.int16"),
    torch.float8_e4m3fn: _coded("float8", "tl.uint8"),
    torch.int32: Type("tl.int32", "tl.int32"),
    torch.int16: _integer("tl.int16"),
    torch.uint8: _integer("tl.uint8"),
    torch.int8: _integer("tl.uint8"),  # Formulas use it only for its bits.
    torch.bool: Type("tl.int1", "tl.int32", "({0} != 0)", "{0}.to(tl.int32)"),
}
_EXPRESSIONS = {
    **operators.EXPRESSIONS,
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in COMPARISONS.items()},
    "neg": "{0} * -1",  # Triton's minus is 0 - x, which loses the sign of a zero.
    "abs": "tl.abs({0})",
    "floor": "tl.floor({0})",
    "where": "tl.where({0}, {1}, {2})",
    "sqrt": "tl.sqrt({0})",
    "rsqrt": "1 / tl.sqrt({0})",
    "reciprocal": "1 / {0}",
}
# In fp32, Triton's default division and root are approximate.
_IN_FP32 = {
    **_EXPRESSIONS,
    "div": "tl.div_rn({0}, {1})",
    "sqrt": "root({0})",
    "rsqrt": "tl.div_rn(tl.full([], 1, tl.float32), root({0}))",
    "reciprocal": "tl.div_rn(tl.full([], 1, tl.float32), {0})",
}
_WITHOUT_FP64 = {
    **{name: text.replace("root(", "tl.sqrt_rn(") for name, text in _IN_FP32.items() if "each_" not in text},
    **{name: f"tl.{name}({{0}})" for name in ("exp", "log")},
}
# triton-ascend 3.2 crashes on `div_rn` of scalars.
_SCALARS_WITHOUT_FP64 = {
    **_WITHOUT_FP64,
    **{name: _EXPRESSIONS[name] for name in ("div", "rsqrt", "reciprocal", "sqrt")},
}


def type_of(node: Node) -> Type:
    if (dtype := value_of(node).dtype) not in TYPES:
        raise TargetError(f"the triton target has no code for {dtype}")
    return TYPES[dtype]


def joined(result: Result, first: str, second: str) -> str:
    return f"{first} + {second}" if result.op == "sum" else f"maximum({first}, {second})"


def reduced(result: Result, terms: str, axis: int) -> str:
    return f"{'tl.sum' if result.op == 'sum' else 'largest'}({terms}, {axis})"


def block(opening: str, lines: Sequence[str]) -> list[str]:
    return [f"{opening}:", *(f"    {line}" for line in lines)]


def function(name: str, parameters: Sequence[str], lines: Sequence[str]) -> list[str]:
    """A kernel that is compiled once, whatever the values and the alignment of its arguments."""
    names = list(parameters)
    decorator = f"@triton.jit(do_not_specialize={names}, do_not_specialize_on_alignment={names})"
    return ["", decorator, *block(f"def {name}({', '.join(names)})", lines)]


def module(*functions: list[str], uses: Sequence[str] = ("functions",)) -> str:
    imports = ["import triton", "import triton.language as tl"]
    imports += [f"from {__package__}.{name} import *" for name in uses]
    return "\n".join([*imports, *itertools.chain(*functions), ""])


class Printer:
    """Collects the lines of one function. `shape` is that of its constants."""

    def __init__(self, shape: str = "[]", for_npu: bool = False) -> None:
        self._is_for_npu = for_npu
        self.lines: list[str] = []
        self.names: dict[Node, str] = {}
        self._shape, self._numbers = shape, itertools.count()

    def let(self, expression: str) -> str:
        name = f"v{next(self._numbers)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def define(self, node: Node, expression: str | None = None) -> None:
        self.names[node] = self.let(expression or self._expression(node))

    def take(self) -> list[str]:
        lines, self.lines = self.lines, []
        return lines

    def inline(self, gm: GraphModule, inputs: Sequence[str]) -> list[str]:
        """Print a graph that writes nothing, and return the names of its results."""
        self.names.update(zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in gm.graph.nodes:
            if node.op not in ("placeholder", "output"):
                self.define(node)
        results: Any = gm.graph.output_node().args[0]
        return [self.names[node] for node in results]

    def constant(self, node: Any) -> str | None:
        """The name of a literal or of its cast, which an instruction can hold. None for any other node."""
        name = op_name(node)
        if name != "scalar_tensor" and not (name == "_to_copy" and self.constant(node.args[0])):
            return None
        self.define(node)
        return self.names[node]

    def define_scalars(self, kernel: Kernel, coefficients: Sequence[str]) -> None:
        """A body's coefficients, and all that it works out from them alone."""
        for node, expression in zip(kernel.coefficient_nodes, coefficients, strict=True):
            self.define(node, expression)
        for node in kernel.body.graph.nodes:
            if node.op == "call_function" and is_scalar(node):
                self.define(node)

    def update_lanes(
        self,
        kernel: Kernel,
        places: Sequence[str],
        at: str,
        live: str | None,
        lanes: int,
        loads: dict[Node, str] | None = None,
    ) -> None:
        """Load, compute and store. `places` point at each operand's elements, whose positions are `at`.

        `loads` has the operands that are read in some other way.
        """
        blocked = kernel.blocked_nodes
        pointers = dict(zip(kernel.operand_nodes, map(self.let, places), strict=True))
        for node, pointer in pointers.items():
            loaded = (loads or {}).get(node) or self._load(pointer, live, node in blocked)
            self.define(node, type_of(node).load.format(loaded))
        if kernel.position_node is not None:
            self.define(kernel.position_node, at)
        calls: list[Any] = [
            n for n in kernel.body.graph.nodes if n.op == "call_function" and not is_scalar(n)
        ]
        for node in (node for node in calls if op_name(node) != "copy_"):
            if node.target is block_max.op:
                self.define(node, self._block_max(self.names[node.args[0]], live, lanes))
            else:
                self.define(node, self.names[node.args[0]] if node.target is spread_blocks.op else None)
        stores = [node.args for node in calls if op_name(node) == "copy_"]
        if blocked and stores and not self._is_for_npu:
            # Several threads read the offset that one of them writes.
            self.lines.append("tl.debug_barrier()")
        for target, value in stores:
            pointer, stored = pointers[target], self.stored(value)
            if target in blocked:
                self._store_blocks(pointer, stored, at, live, lanes)
            else:
                self._store(pointer, stored, live)

    def _load(self, pointer: str, live: str | None, is_blocked: bool) -> str:
        return f"tl.load({pointer}, {live})" if live else f"tl.load({pointer})"

    def _block_max(self, value: str, live: str | None, lanes: int) -> str:
        """Every lane gets its block's value."""
        shape = [lanes // BLOCK, BLOCK]
        blocks = f"tl.reshape({f'tl.where({live}, {value}, 0.0)' if live else value}, {shape})"
        return f"tl.reshape(tl.broadcast_to(tl.max({blocks}, 1)[:, None], {shape}), [{lanes}])"

    def _store(self, pointer: str, value: str, live: str | None) -> None:
        self.lines.append(
            f"tl.store({pointer}, {value}, {live})" if live else f"tl.store({pointer}, {value})"
        )

    def _store_blocks(self, pointer: str, value: str, at: str, live: str | None, lanes: int) -> None:
        """Each block's first lane stores its value."""
        if live:
            self._store(pointer, value, f"((({at}) & {BLOCK - 1}) == 0) & {live}")
            return
        # With a lane for each thread, no value has to move between threads.
        threads = lanes // PER_THREAD
        pointer, value = (f"first_of_each({lane}, {threads})" for lane in (pointer, value))
        self._store(pointer, value, f"tl.arange(0, {threads}) % {BLOCK // PER_THREAD} == 0")

    def stored(self, value: Any) -> str:
        """A value as it is kept in memory."""
        if value.target is BIT_CAST and value_of(value).itemsize < 4:  # Its bits are already there.
            return f"{self.names[value.args[0]]}.to({type_of(value).memory})"
        return type_of(value).store.format(self.names[value])

    def _expression(self, node: Any) -> str:
        name, dtype, kind = op_name(node), value_of(node).dtype, type_of(node)
        if name == "scalar_tensor":
            return self._constant(node.args[0], kind.register)
        if name == "_to_copy":
            source = node.args[0]
            value, found = self.names[source], type_of(source)
            if value_of(source).is_floating_point() and source.op != "placeholder":
                value = found.load.format(found.store.format(value))
            return f"{value} != 0" if dtype == torch.bool else f"{value}.to({kind.register})"
        if node.target is BIT_CAST and dtype.itemsize == value_of(node.args[0]).itemsize:
            if dtype.itemsize < 4:
                return kind.load.format(self.stored(node))
            return f"{self.names[node.args[0]]}.to({kind.register}, bitcast=True)"
        in_fp32 = _IN_FP32
        if self._is_for_npu:
            in_fp32 = _SCALARS_WITHOUT_FP64 if is_scalar(node) else _WITHOUT_FP64
        expressions = in_fp32 if kind.register == "tl.float32" else _EXPRESSIONS
        arguments = arguments_of(node, self.names, expressions, "triton")
        return expressions[str(name)].format(*arguments)

    def _constant(self, value: float, register: str) -> str:
        """A float is given by its bits: Triton would round a literal to fp32, or drop a zero's sign."""
        if register == "tl.float64":
            integer, (bits,) = "tl.int64", struct.unpack("q", struct.pack("d", value))
        elif register == "tl.float32":
            integer, (bits,) = "tl.int32", struct.unpack("i", bytes(ctypes.c_float(value)))
        else:
            return f"tl.full({self._shape}, {int(value)}, {register})"
        return f"tl.full({self._shape}, {bits}, {integer}).to({register}, bitcast=True)"
