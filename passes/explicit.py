"""Runs a graph with its element-wise ops spelled in primitives, and every change of dtype explicit."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import map_arg

from compiled_optim._torch.dynamo import is_torch_optimizer_file
from compiled_optim.ir.ops import COMPARISONS, FLOATS, FORMULAS
from compiled_optim.passes.analysis.memory import renamed_tensor
from compiled_optim.passes.analysis.nodes import Elementwise, dtype_of, elementwise, is_scalar, value_of

_MASKS = ("condition", "mask")


class ExplicitArithmetic(Interpreter):
    """Like eager torch, computes 16-bit ops in fp32 and rounds after each.

    With `exact_scalars`, scalar inputs arrive as fp64 0-d tensors. Each op casts them as it needs.
    """

    def __init__(self, gm: GraphModule, exact_scalars: bool = False) -> None:
        super().__init__(gm)
        self.exact_scalars = exact_scalars
        self._widens = exact_scalars and stands_for_floats(gm.graph.nodes)
        self.ops = {node: op for node in gm.graph.nodes if (op := elementwise(node))}
        # Computed here, since comparing symbolic shapes during a trace would be traced too.
        self._same_as = {n: renamed_tensor(n, op) for n, op in self.ops.items() if op.written is None}

    def run_node(self, n: Node) -> Any:
        op = self.ops.get(n)
        if op is None or not (self.exact_scalars or isinstance(value_of(n), torch.Tensor)):
            return super().run_node(n)
        if same := self._same_as.get(n):
            return self.env[same]
        arguments: Any = map_arg(op.arguments, self.env.__getitem__)
        result = evaluate(n, op, arguments, self._widens)
        if op.written is not None:
            return self.env[op.written].copy_(result)
        if result.dim() == 0 and not is_scalar(n):
            return torch.ops.aten.copy(arguments["input"], result)
        return result.clone() if any(result is value for value in arguments.values()) else result


def stands_for_floats(nodes: Iterable[Node]) -> bool:
    """Whether these nodes' fp32 scalars are Python floats in eager mode, and so belong in fp64.

    torch's optimizers read a step count with `.item()`, except under Dynamo.
    RAdam's threshold needs the digits.
    """
    return any(is_scalar(node) and is_torch_optimizer_file(node.stack_trace or "") for node in nodes)


def evaluate(
    node: Node, op: Elementwise, arguments: dict[str, Any], widen_scalars: bool = False
) -> torch.Tensor:
    """Apply `node`'s formula, out of place, to the given values of its arguments."""
    result_dtype = dtype_of(node)
    assert result_dtype is not None
    common = _common_dtype(node, op)
    if widen_scalars and is_scalar(node):
        common = torch.float64 if common == torch.float32 else common
        result_dtype = torch.float64 if result_dtype == torch.float32 else result_dtype
    if op.name == "nan_to_num":
        defaults = {"nan": 0.0, "posinf": torch.finfo(common).max, "neginf": torch.finfo(common).min}
        arguments = {**defaults, **{name: value for name, value in arguments.items() if value is not None}}
    compares = op.name in COMPARISONS
    moves_only = op.name in ("cast", "copy", "zero") or common == torch.bool
    compute = common if moves_only else torch.promote_types(common, torch.float32)

    def convert(name: str, value: Any) -> torch.Tensor:
        # torch rounds the operands of a comparison to their common dtype, but not a scalar factor.
        first = common if compares else compute
        if not isinstance(value, torch.Tensor):
            value = torch.scalar_tensor(value, dtype=first)
        return value.to(torch.bool) if name in _MASKS else value.to(first).to(compute)

    operands = {
        name: convert(name, value)
        for name, value in arguments.items()
        if value is not None
        and not (name in ("alpha", "value") and op.name != "masked_fill" and _is_one(value))
    }
    if op.name == "mul" and _is_one(arguments["other"]):
        # Dynamo in torch 2.7 writes `add_(x, alpha=1)` as `add_(x * 1)`.
        return operands["input"].to(result_dtype)
    result = FORMULAS[op.name](**operands)
    return (result if result.dtype == torch.bool else result.to(common)).to(result_dtype)


def _is_one(value: Any) -> bool:
    return isinstance(value, int | float) and value == 1


def _common_dtype(node: Node, op: Elementwise) -> torch.dtype:
    """The dtype that torch promotes the operands to. In place, or with `out`, it may not be the result's."""
    dtype = dtype_of(node)
    assert dtype is not None
    if op.name in ("cast", "copy", "zero", "masked_fill") or not (op.written or dtype == torch.bool):
        return dtype
    values = [value_of(a) for name, a in op.arguments.items() if name not in (*_MASKS, "alpha", "value")]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    floats = [tensor for tensor in tensors if tensor.dtype in FLOATS]
    # A tensor with dimensions outranks one without, and either outranks a number.
    if deciding := [tensor for tensor in floats if tensor.dim()] or floats:
        return functools.reduce(torch.promote_types, (tensor.dtype for tensor in deciding))
    if op.name not in COMPARISONS:
        return dtype
    return torch.get_default_dtype() if tensors else torch.float64
