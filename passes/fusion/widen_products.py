"""Undo the rounding that Dynamo adds when it spells out `addcmul_` and `addcdiv_` on narrow operands.

    fma(mul(g, g), s, v)    ->    fma(mul(g.float(), g.float()), s, v)

Eagerly the product is never rounded to 16 bits, where the square of an fp16 gradient of 300 is inf.
A product that is already as wide as the sum, or that autograd records, is left alone.
The program's own `x.add_(torch.mul(a, b), alpha=tensor)` looks the same, and so loses one rounding.
"""

import operator
import re
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compiled_optim.ir.ops import FLOATS
from compiled_optim.passes.analysis.nodes import dtype_of, is_scalar, op_name, value_of
from compiled_optim.passes.splice import call


def widen_products(gm: GraphModule) -> int:
    """Return the number of products widened."""
    products = [
        node for node in gm.graph.nodes if op_name(node) in ("mul", "div") and node.op == "call_function"
    ]
    return sum(_widen(product) for product in products if len(product.users) == 1)


def _sum_of(product: Node) -> Node | None:
    """The node that adds this product, scaled, if Dynamo has spelled out an op there."""
    (scaled,) = product.users
    if scaled.args[:1] != (product,) or product.kwargs:
        return None
    if op_name(scaled) == "fma":
        return scaled if product.target in (torch.mul, torch.div) else None
    # torch 2.11 and older write `x.add_(a * b * s)`, so only the source line shows the original op.
    total = next(iter(scaled.users), scaled)
    is_spelled_out = re.search(r"addc(mul|div)_", product.stack_trace or "") and len(scaled.users) == 1
    return total if is_spelled_out and scaled.target is operator.mul and op_name(total) == "add_" else None


def _widen(product: Any) -> bool:
    total = value_of(_sum_of(product))
    if not isinstance(total, torch.Tensor) or dtype_of(product) not in FLOATS or is_scalar(product):
        return False
    if not all(isinstance(value_of(operand), torch.Tensor) for operand in product.args):
        return False
    graph, (scaled,), wide = product.graph, product.users, torch.promote_types(total.dtype, torch.float32)
    if dtype_of(product) == wide or value_of(product).requires_grad:
        return False
    with graph.inserting_before(product):
        operands = [call(graph, torch.ops.aten._to_copy.default, a, dtype=wide) for a in product.args]
        widened = call(graph, product.target, *operands)
    with graph.inserting_before(scaled):
        scaled.replace_all_uses_with(call(graph, scaled.target, widened, *scaled.args[1:]))
    graph.erase_node(scaled)
    graph.erase_node(product)
    return True
