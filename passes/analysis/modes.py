"""Global modes that change what an op does: autograd, autocast and the like."""

import re

import torch
from torch.fx import Graph, Node

from compiled_optim._torch.tracing import (
    enter_autocast,
    enter_inference_mode,
    exit_autocast,
    exit_inference_mode,
    is_any_autocast_enabled,
    set_grad_enabled,
)
from compiled_optim.passes.analysis.nodes import value_of

# No op may cross a change of stream or of one of torch.func's levels.
_BARRIERS = re.compile("stream|_increment_nesting|_dual_level")


def plain_nodes(graph: Graph) -> set[Node]:
    """Nodes that autograd does not record and that no other mode touches, given the caller's modes."""
    recording = torch.is_grad_enabled()
    depth = int(is_any_autocast_enabled())
    plain = set()
    for node in graph.nodes:
        if node.op == "call_function" and _BARRIERS.search(getattr(node.target, "__name__", "")):
            return set()
        if node.target is set_grad_enabled:
            recording = bool(node.args[0])
        depth += node.target in (enter_autocast, enter_inference_mode)
        depth -= node.target in (exit_autocast, exit_inference_mode)
        needs_grad = (
            getattr(value_of(argument), "requires_grad", False) for argument in node.all_input_nodes
        )
        if not depth and not (recording and any(needs_grad)):
            plain.add(node)
    return plain
