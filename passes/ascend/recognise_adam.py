"""Rewrite any spelling of Adam's chain to `apply_adam_w`. With scalars for all but m, v, p and g:

    m = a*m + (1-a)*g;  v = b*v + (1-b)*g*g;  p = k*p - m / (c*sqrt(q*v) + d)

`g` is any tensor, so L2 decay and `maximize` stay in front of the op. amsgrad, eps inside the
root, rounding between the ops, or an intermediate that is read elsewhere leave the chain alone.
"""

import itertools
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from compiled_optim.ir.cann_ops import APPLY_ADAM_W
from compiled_optim.passes.analysis.algebra import Algebra, is_one
from compiled_optim.passes.analysis.nodes import op_name
from compiled_optim.passes.ascend.stored_values import (
    Stored,
    replace_chain,
    tensors_before,
    weights_with_state,
)
from compiled_optim.passes.splice import ancestors, call

aten = torch.ops.aten
_TINY_LR = 1e-30


def recognise_adam(gm: GraphModule) -> int:
    """Return the number of chains rewritten. The graph must be canonical."""
    return sum(
        any(_rewrite(param, first, second) for first, second in itertools.permutations(moments, 2))
        for param, moments in weights_with_state(gm.graph)
    )


def _rewrite(param: Stored, first: Stored, second: Stored) -> bool:
    algebra = Algebra(param.new.graph)
    step = _match_step(algebra, param, first, second)
    moments = step and _match_moments(algebra, first, second)
    if not step or not moments:
        return False
    grad, beta1, beta2 = moments
    weight_factor, lr, eps = step

    def scalars() -> list[Node]:
        rates = _lr_and_decay(algebra, algebra.emit(lr), algebra.emit(sympy.cancel(1 - weight_factor)))
        return [
            algebra.cast(node, torch.float32) for node in (*rates, *map(algebra.emit, (beta1, beta2, eps)))
        ]

    return replace_chain(
        APPLY_ADAM_W, (param, first, second), grad, scalars, neutral=(0.0, 0.0, 1.0, 1.0, 1.0)
    )


def _match_step(
    algebra: Algebra, param: Stored, first: Stored, second: Stored
) -> tuple[Any, Any, Any] | None:
    """`(k, lr, eps)` such that the new weight is `k*p - lr * m / (sqrt(v) + eps)`."""
    cuts = (param.old, first.new, second.new)
    p, m, v = map(algebra.symbol, cuts)
    updated = algebra.expression(param.new, cuts)
    roots: list[Any] = [node for node in algebra.tensors_in(updated) if node not in cuts]
    if len(roots) != 1 or op_name(roots[0]) not in ("sqrt", "rsqrt"):
        return None
    change = updated.subs(p, 0)
    under_root = algebra.coefficients(algebra.expression(roots[0].args[0], cuts), v)
    weight_factor = under_root and algebra.coefficients(updated - change, p)
    denominator = weight_factor and algebra.coefficients(-m / change, algebra.symbol(roots[0]), sympy.S.One)
    if not (under_root and weight_factor and denominator) or denominator[0] == 0:
        return None
    root_scale = sympy.sqrt(under_root[0])
    lr, eps = sympy.cancel(1 / denominator[0]), sympy.cancel(denominator[1] / denominator[0])
    return weight_factor[0], lr / root_scale, eps / root_scale


def _match_moments(algebra: Algebra, first: Stored, second: Stored) -> tuple[Node, Any, Any] | None:
    shared = ancestors([second.new])
    for grad in (node for node in tensors_before(first.new) if node in shared):
        cuts = (first.old, second.old, grad)
        m, v, g = map(algebra.symbol, cuts)
        mean = algebra.coefficients(algebra.expression(first.new, cuts), m, g)
        square = mean and algebra.coefficients(algebra.expression(second.new, cuts), v, g**2)
        if mean and square and is_one(sum(mean)) and is_one(sum(square)):
            return grad, mean[0], square[0]
    return None


def _lr_and_decay(algebra: Algebra, lr: Node, shrink: Node) -> tuple[Node, Node]:
    """The op's `lr` and `decay`. It shrinks weights by their product, so decay at lr 0 needs a tiny lr."""
    graph, tiny = lr.graph, algebra.constant(_TINY_LR)
    vanishes = call(graph, aten.lt.Tensor, call(graph, aten.abs.default, lr), tiny)
    divisor = call(graph, aten.where.self, vanishes, tiny, lr)
    no_decay = call(graph, aten.eq.Tensor, shrink, algebra.constant(0.0))
    return call(graph, aten.where.self, no_decay, lr, divisor), call(graph, aten.div.Tensor, shrink, divisor)
