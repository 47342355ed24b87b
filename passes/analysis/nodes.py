"""What a node computes, whether Dynamo wrote it (`x.mul_(y)`) or make_fx (`aten.mul_.Tensor`)."""

import functools
import inspect
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from compiled_optim._torch.tracing import OpOverload, autograd_functions, statically_known_true
from compiled_optim.ir.ops import COMPARISONS, FLOATS, FORMULAS, LOGICAL, POWERS
from compiled_optim.ir.whole_ops import reconciled

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)

_CASTS = {
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "clone", "contiguous", "detach"),
    *("alias", "_to_copy", "convert_element_type", "_get_data_attr", "item", "_local_scalar_dense"),
    *("sym_float", "scalar_tensor", "tensor", "as_tensor"),
}
_IN_PLACE_OPERATORS = {
    *("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"),
}
_ALSO_POINTWISE = (
    *("_to_copy", "clone", "detach", "alias", "zeros_like", "ones_like", "full_like", "masked_fill"),
    *("__and__", "__or__", "__rshift__", "fma", "relu"),
)
_POINTWISE_OVERLOADS = (torch.ops.aten.view.dtype, reconciled.op)
_CONSTANTS = {"ones": 1.0, "zeros": 0.0}
_SYNONYMS = {
    **{f"i{name}": f"{name}_" for name in ("add", "sub", "mul", "pow")},
    **{"truediv": "div", "itruediv": "div_", "true_divide": "div", "divide": "div", "multiply": "mul"},
    **{"subtract": "sub", "clip": "clamp", "clip_": "clamp_", "sgn": "sign", "sgn_": "sign_"},
    **{"fill_": "copy_", "sym_sqrt": "sqrt", "_sym_sqrt": "sqrt", "max": "maximum", "min": "minimum"},
    **{"and_": "logical_and", "or_": "logical_or", "invert": "logical_not"},
    **{f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "not")},
}


@dataclass(frozen=True)
class Elementwise:
    """A call to `FORMULAS[name]`. `written` is the tensor that an in-place call overwrites."""

    name: str
    arguments: dict[str, Any]
    written: Node | None


def value_of(node: Any) -> Any:
    """The example value that tracing recorded for a node. A constant is returned as it is."""
    if not isinstance(node, Node):
        return node
    return node.meta.get("val", node.meta.get("example_value"))


def is_scalar(node: Node) -> bool:
    value = value_of(node)
    return value.dim() == 0 if isinstance(value, torch.Tensor) else isinstance(value, _NUMBERS)


def is_input(node: Node) -> bool:
    """Whether it is a placeholder or a tensor attribute, which is how Dynamo passes weights and state."""
    return node.op == "placeholder" or (node.op == "get_attr" and isinstance(value_of(node), torch.Tensor))


def dtype_of(node: Node) -> torch.dtype | None:
    value = value_of(node)
    if isinstance(value, torch.Tensor):
        return value.dtype
    return torch.float64 if isinstance(value, float | torch.SymFloat) else None


def op_name(node: Node) -> str | None:
    """The name of a torch or Python op. None for a user's function, even one of the same name."""
    target: Any = node.target
    if node.op == "call_method":
        return target
    if node.op != "call_function":
        return None
    if isinstance(target, OpOverload):
        return target.overloadpacket.__name__ if target.namespace in ("aten", "prims") else None
    name = getattr(target, "__name__", "")
    homes = (torch, operator, math, autograd_functions)
    return name if any(getattr(home, name, None) is target for home in homes) else None


def is_pointwise(target: Any) -> bool:
    """Whether each element of an ATen op's result depends only on its operands' elements at that place."""
    if not isinstance(target, OpOverload):
        return False
    is_untagged = target.overloadpacket.__name__ in _ALSO_POINTWISE or target in _POINTWISE_OVERLOADS
    return is_untagged or torch.Tag.pointwise in target.tags


def surely_written(node: Node) -> list[Node]:
    """The arguments that a call overwrites by its spelling: `x.add_(y)`, `x += y`, `x[i] = y`, `out=x`."""
    name = op_name(node) or ""
    written: list[Node] = []
    if (name.endswith("_") and name not in ("and_", "or_")) or name in _IN_PLACE_OPERATORS:
        map_arg(node.args[:1], written.append)
    map_arg(node.kwargs.get("out"), written.append)
    return written


def elementwise(node: Node, broadcasts: bool = False) -> Elementwise | None:
    """Describe a floating-point op whose tensors are all 0-d or of the result's shape and device."""
    spelled = op_name(node)
    if spelled is None or dtype_of(node) not in (*FLOATS, torch.bool):
        return None
    args, kwargs = node.args, dict(node.kwargs)
    name = _SYNONYMS.get(spelled, spelled)
    written = kwargs.pop("out", None)
    if name in _CASTS:
        name, args, kwargs = "cast", args[:1], {}
    elif name in _CONSTANTS and is_scalar(node):
        name, args, kwargs = "cast", (_CONSTANTS[name],), {}
    elif name == "full_like":
        name, kwargs = "copy", {}
    elif name.endswith("_") and args:
        # `x += y` on a Python number makes a new one.
        name, written = name[:-1], args[0] if isinstance(value_of(args[0]), torch.Tensor) else None
    if spelled == "where" and node.op == "call_method":
        args = (*args[1:2], args[0], *args[2:])
    if name not in FORMULAS or not isinstance(written, Node | None):
        return None
    try:
        arguments = dict(_signature(name).bind(*args, **kwargs).arguments)
    except TypeError:
        return None
    if spelled in ("max", "min") and not isinstance(value_of(arguments["other"]), torch.Tensor):
        return None  # A reduction over a dimension.
    if name == "pow" and not isinstance(arguments["exponent"], Node) and arguments["exponent"] in POWERS:
        name = POWERS[arguments.pop("exponent")]
    if not broadcasts and not all(_fits(a, node) for a in (*arguments.values(), *node.all_input_nodes)):
        return None
    if not _dtypes_fit(name, arguments, node):
        return None
    return Elementwise(name, arguments, written if isinstance(written, Node) else None)


@functools.cache
def _signature(name: str) -> inspect.Signature:
    return inspect.signature(FORMULAS[name])


def _fits(argument: Any, node: Node) -> bool:
    if not isinstance(argument, Node):
        return argument is None or isinstance(argument, int | float)
    value, result = value_of(argument), value_of(node)
    if not isinstance(value, torch.Tensor):
        return isinstance(value, _NUMBERS)
    if value.layout != torch.strided or value.is_complex() or hasattr(value, "__tensor_flatten__"):
        return False
    if value.dim() == 0:
        return True
    return (
        isinstance(result, torch.Tensor)
        and value.dtype in (*FLOATS, torch.bool)
        and value.device == result.device
        and value.dim() == result.dim()
        and all(statically_known_true(a == b) for a, b in zip(value.shape, result.shape, strict=True))
    )


def _dtypes_fit(name: str, arguments: dict[str, Any], node: Node) -> bool:
    """Whether `FORMULAS[name]` suits these dtypes. Arithmetic on bools does not: there `+` means `or`."""
    if name in (*LOGICAL, "logical_not"):
        return all(isinstance(a, Node) and dtype_of(a) == torch.bool for a in arguments.values())
    if dtype_of(node) != torch.bool:
        return True
    compares = name in (*COMPARISONS, "isnan")
    return compares and any(isinstance(a, Node) and dtype_of(a) in FLOATS for a in arguments.values())


def call_signature(node: Node, example: Callable[[Node], Any] = value_of) -> str:
    """Equal for calls of one op with equal constants, on tensors of equal dtypes and layouts."""

    def describe(argument: Node) -> Any:
        value, position = example(argument), node.all_input_nodes.index(argument)
        if not isinstance(value, torch.Tensor):
            return position, value
        return position, value.dtype, value.device, value.shape, value.stride()

    return repr((node.target, map_arg((node.args, node.kwargs), describe)))
