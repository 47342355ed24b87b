"""Rewrite any spelling of SGD's momentum chain to `apply_momentum`. With scalars mu and lr:

    b = mu*b + g;  p = p - lr*b        or, for Nesterov,    p = p - lr*(g + mu*b)

`g` is any tensor, so decay, dampening and `maximize` stay in front of the op. Decoupled decay, or an
intermediate that is read elsewhere, leaves the chain alone.
"""

import torch
from torch.fx import GraphModule, Node

from compiled_optim.ir.cann_ops import APPLY_MOMENTUM
from compiled_optim.passes.analysis.algebra import Algebra, is_one
from compiled_optim.passes.ascend.stored_values import (
    Stored,
    replace_chain,
    tensors_before,
    weights_with_state,
)


def recognise_momentum(gm: GraphModule) -> int:
    """Return the number of chains rewritten. The graph must be canonical."""
    return sum(
        any(_rewrite(param, buffer, grad) for buffer in buffers for grad in tensors_before(buffer.new))
        for param, buffers in weights_with_state(gm.graph)
    )


def _rewrite(param: Stored, buffer: Stored, grad: Node) -> bool:
    if grad in (param.old, buffer.old):
        return False
    algebra = Algebra(grad.graph)
    p, old, new, g = map(algebra.symbol, (param.old, buffer.old, buffer.new, grad))
    blend = algebra.coefficients(algebra.expression(buffer.new, (buffer.old, grad)), old, g)
    if not blend or not is_one(blend[1]):
        return False
    step = algebra.coefficients(algebra.expression(param.new, (param.old, buffer.new, grad)), p, new, g)
    if not step or not is_one(step[0]):
        return False
    momentum, nesterov = blend[0], step[2] != 0
    if nesterov and not is_one(step[1] / (step[2] * momentum)):
        return False
    lr = -step[2] if nesterov else -step[1]

    def scalars() -> list[Node]:
        return [algebra.cast(algebra.emit(value), torch.float32) for value in (lr, momentum)]

    return replace_chain(APPLY_MOMENTUM, (param, buffer), grad, scalars, (0.0, 1.0), nesterov)
