"""Global modes that change what an op does: autograd, autocast and the like."""

import contextlib
from collections.abc import Iterator

import torch
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import Graph, Node

from compiled_optim.passes.analysis.nodes import value_of


def plain_nodes(graph: Graph) -> set[Node]:
    """Nodes that autograd does not record and autocast does not touch, given the caller's modes."""
    recording = torch.is_grad_enabled()
    autocast_depth = int(torch._C._is_any_autocast_enabled())
    plain = set()
    for node in graph.nodes:
        if node.target is torch._C._set_grad_enabled:
            recording = bool(node.args[0])
        autocast_depth += (node.target is _enter_autocast) - (node.target is _exit_autocast)
        needs_grad = (
            getattr(value_of(argument), "requires_grad", False) for argument in node.all_input_nodes
        )
        if not autocast_depth and not (recording and any(needs_grad)):
            plain.add(node)
    return plain


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Shield a trace of ours from the caller's default device, autocast, inference mode and compiler."""
    from torch._dynamo.convert_frame import compile_lock

    with (
        compile_lock,  # Tracing patches globals, so threads take turns, also with Dynamo's own traces.
        torch._guards.tracing(None),
        torch._subclasses.fake_tensor.unset_fake_temporarily(),
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.device("cpu"),
    ):
        yield
