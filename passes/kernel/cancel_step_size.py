"""Move a step size out of a denominator, where a step size of 0 would give 0/0.

    m / (r / (b*s) + eps/s)    ->    s*m / (r/b + eps)

Dynamo traces torch's Adam in the first form, although it runs eagerly in the second. The first turns
weights into NaN wherever the second moment is 0 while lr is 0, as at the start of a warm-up.
"""

from typing import Any

import torch
from torch.fx import GraphModule

from compiled_optim.passes.analysis.nodes import dtype_of, is_scalar
from compiled_optim.passes.splice import call

aten = torch.ops.aten


def cancel_step_size(gm: GraphModule) -> int:
    """Return the number of quotients rewritten. The graph must be canonical."""
    matches = sum(map(_rewrite, gm.graph.find_nodes(op="call_function", target=aten.div.Tensor)))
    if matches:
        gm.graph.eliminate_dead_code()
    return matches


def _rewrite(quotient: Any) -> bool:
    total = _beneath_casts(quotient.args[1], aten.add.Tensor, private=True)
    scaled = total and _beneath_casts(total.args[0], aten.div.Tensor, private=True)
    if not scaled or is_scalar(scaled) or not (is_scalar(scaled.args[1]) and is_scalar(total.args[1])):
        return False
    product = _beneath_casts(scaled.args[1], aten.mul.Tensor)
    eps = _as_quotient(total.args[1])
    if not product or not eps or product.args[1] is not eps[1]:
        return False

    def widened_for(node: Any, scalar: Any) -> Any:
        with node.graph.inserting_before(node):
            return call(node.graph, aten._to_copy.default, scalar, dtype=dtype_of(node))

    scaled.update_arg(1, widened_for(scaled, product.args[0]))
    total.update_arg(1, widened_for(total, eps[0]))
    step_size = widened_for(quotient, eps[1])
    with quotient.graph.inserting_before(quotient):
        quotient.update_arg(0, call(quotient.graph, aten.mul.Tensor, step_size, quotient.args[0]))
    return True


def _as_quotient(node: Any) -> Any:
    if quotient := _beneath_casts(node, aten.div.Tensor):
        return quotient.args
    # How a number divided by a tensor reaches ATen.
    product = _beneath_casts(node, aten.mul.Tensor)
    inverse = product and _beneath_casts(product.args[0], aten.reciprocal.default)
    return inverse and (product.args[1], inverse.args[0])


def _beneath_casts(node: Any, target: Any, private: bool = False) -> Any:
    """The call to `target` behind any casts of `node`, or None. With `private`, each must have one reader."""
    while isinstance(node, torch.fx.Node) and not (private and len(node.users) > 1):
        if node.target is not aten._to_copy.default:
            plain = not node.kwargs and all(isinstance(argument, torch.fx.Node) for argument in node.args)
            return node if node.target is target and plain else None
        node = node.args[0]
    return None
