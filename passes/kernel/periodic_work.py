"""Leave out work that an update needs only on some steps.

    basis = where(step % 10 == 0, qr(...), basis)    ->    basis, on the nine steps between
    basis = where(step == 1, eigh(...), basis)       ->    basis, after the first

Results are the same. If the count is on a device, the update runs as it was written.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compiled_optim.ir.whole_ops import sum_over_params
from compiled_optim.passes.analysis.nodes import is_pointwise, is_scalar, op_name, value_of
from compiled_optim.passes.splice import ancestors, extract


def _choices(gm: GraphModule, scalar_count: int) -> list[Any]:
    """The `where` nodes worth deciding on the host.

    Their conditions read only the update's scalars, and either take a remainder or choose a factorisation.
    """
    if any(node.target is sum_over_params.op for node in gm.graph.nodes):
        return []  # Parameters with different counts would no longer take the same totals.
    scalars = gm.graph.find_nodes(op="placeholder")[:scalar_count]

    def is_worth_deciding(condition: Any, *sides: Any) -> bool:
        work = ancestors([condition], stop=scalars)
        is_known = all(
            is_scalar(n) and (is_pointwise(n.target) or op_name(n) == "scalar_tensor") for n in work
        )
        on_one_side = set(ancestors([sides[0]])) ^ set(ancestors([sides[1]]))
        is_costly = any("linalg_" in (op_name(node) or "") for node in on_one_side)
        return is_known and (is_costly or any(op_name(node) == "remainder" for node in work))

    found = gm.graph.find_nodes(op="call_function", target=torch.ops.aten.where.self)
    return [node for node in found if not is_scalar(node) and is_worth_deciding(*node.args)]


def periodic_conditions(gm: GraphModule, scalar_count: int) -> GraphModule | None:
    """A module that computes the conditions of `_choices` from the scalars, or None if there are none."""
    conditions = [node.args[0] for node in _choices(gm, scalar_count)]
    scalars = gm.graph.find_nodes(op="placeholder")[:scalar_count]
    work = ancestors(conditions, stop=scalars)
    return (
        extract(scalars, [n for n in gm.graph.nodes if n in work], tuple(conditions)) if conditions else None
    )


def take_branches(gm: GraphModule, scalar_count: int, decisions: Sequence[bool]) -> None:
    """Replace each of `_choices` by its chosen branch, unless the `where` also broadcasts or casts that."""
    for node, is_true in zip(_choices(gm, scalar_count), decisions, strict=True):
        side: Node = node.args[1 if is_true else 2]
        if (value_of(side).shape, value_of(side).dtype) == (value_of(node).shape, value_of(node).dtype):
            node.replace_all_uses_with(side)
