"""Undo the rounding that Dynamo adds when it spells out `addcmul_` and `addcdiv_` on narrow operands.

    fma(mul(g, g), s, v)    ->    fma(mul(g.float(), g.float()), s, v)

Eagerly the product is never rounded to 16 bits, where the square of an fp16 gradient of 300 is inf.
A product that is already as wide as the sum, or that autograd records, is left alone.
The program's own `x.add_(torch.mul(a, b), alpha=tensor)` looks the same, and so loses one rounding.
"""

import torch
from torch.fx import GraphModule, Node

from compiled_optim.ir.ops import FLOATS
from compiled_optim.passes.analysis.nodes import dtype_of, op_name, value_of
from compiled_optim.passes.splice import call


def widen_products(gm: GraphModule) -> int:
    """Return the number of products widened."""
    return sum(_widen(node) for node in list(gm.graph.nodes) if op_name(node) == "fma")


def _widen(fma: Node) -> bool:
    product, factor, total = fma.args
    if not isinstance(product, Node) or product.target not in (torch.mul, torch.div):
        return False
    if len(product.users) > 1 or dtype_of(product) not in FLOATS or value_of(fma).requires_grad:
        return False
    wide = torch.promote_types(value_of(fma).dtype, torch.float32)
    if dtype_of(product) == wide:
        return False
    graph = fma.graph
    with graph.inserting_before(product):
        operands = [call(graph, torch.ops.aten._to_copy.default, a, dtype=wide) for a in product.args]
        widened = call(graph, product.target, *operands)  # type: ignore[arg-type]
    with graph.inserting_before(fma):
        fma.replace_all_uses_with(call(graph, fma.target, widened, factor, total))  # type: ignore[arg-type]
    graph.erase_node(fma)
    graph.erase_node(product)
    return True
