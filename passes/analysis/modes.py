"""Global modes that change what an op does: autograd, autocast and the like."""

import torch
from torch.fx import Graph, Node

from compiled_optim._torch.tracing import (
    enter_autocast,
    exit_autocast,
    is_any_autocast_enabled,
    set_grad_enabled,
)
from compiled_optim.passes.analysis.nodes import value_of


def plain_nodes(graph: Graph) -> set[Node]:
    """Nodes that autograd does not record and autocast does not touch, given the caller's modes."""
    recording = torch.is_grad_enabled()
    autocast_depth = int(is_any_autocast_enabled())
    plain = set()
    for node in graph.nodes:
        if node.target is set_grad_enabled:
            recording = bool(node.args[0])
        autocast_depth += (node.target is enter_autocast) - (node.target is exit_autocast)
        needs_grad = (
            getattr(value_of(argument), "requires_grad", False) for argument in node.all_input_nodes
        )
        if not autocast_depth and not (recording and any(needs_grad)):
            plain.add(node)
    return plain
