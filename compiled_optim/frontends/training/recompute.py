"""Gradient checkpointing inside one graph.

A compiler is free to merge a recomputation with the forward pass, or to run it early, and either keeps the
activations alive. So a region is recomputed from copies of its inputs that wait for its incoming gradient.
"""

from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from compiled_optim._torch.tracing import TorchDispatchMode, is_checkpoint, is_mutating, tree_leaves
from compiled_optim.ir.cann_ops import COPY_AFTER

aten = torch.ops.aten


def recompute_checkpoints(forward: GraphModule) -> None:
    """Replace each `torch.utils.checkpoint` call that Dynamo has recorded, nested ones too."""
    for module in forward.modules():
        if isinstance(module, GraphModule):
            for node in filter(is_checkpoint, module.graph.nodes):
                node.target, node.kwargs = _checkpointed, {}  # The options change no value.
            module.recompile()


def _checkpointed(region: GraphModule, *inputs: Any) -> Any:
    draws: deque[Any] = deque()
    incoming: list[Tensor] = []

    def after_gradient(value: Any) -> Any:
        # A weight stays alive anyway, and every activation already depends on a copy.
        if not isinstance(value, Tensor) or isinstance(value, torch.nn.Parameter):
            return value
        return COPY_AFTER(value.detach(), incoming).requires_grad_(value.requires_grad)

    def run(*_: Tensor) -> Any:
        if not has_run:
            with _RandomReplay(draws, replays=False):
                return region(*inputs)
        copies = list(map(after_gradient, inputs))
        with _RandomReplay(draws.copy(), replays=True):
            return region(*copies)

    has_run = False
    # torch checks that these are not written before they are used again. A buffer may be.
    watched = [value for value in inputs if isinstance(value, Tensor) and value.requires_grad]
    outputs = checkpoint(run, *watched, use_reentrant=False, preserve_rng_state=False)
    has_run = True
    for output in tree_leaves(outputs):
        if isinstance(output, Tensor) and output.grad_fn is not None:
            output.register_hook(lambda grad: None if grad is None else incoming.append(grad))
    return outputs


class _RandomReplay(TorchDispatchMode):
    """Keeps what random ops give in the forward pass, and gives it again when a region is recomputed.

    A graph cannot rewind its generator. Of a dropout only the mask is kept.
    """

    def __init__(self, draws: deque[Any], replays: bool) -> None:
        super().__init__()
        self._draws, self._replays = draws, replays

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # torch_npu's attention has the tag too, but attention with dropout never reaches that op.
        if torch.Tag.nondeterministic_seeded not in op.tags or op.namespace == "npu":
            return op(*args, **kwargs or {})
        if not self._replays:
            result = op(*args, **kwargs or {})
            self._draws.append(_copied(result))  # Later ops may write to it.
            return result
        drawn = self._draws.popleft()
        if op is aten.native_dropout.default and args[2] is not False and 0 < args[1] < 1:
            return aten.native_dropout_backward(args[0], drawn[1], 1 / (1 - args[1])), drawn[1]
        return args[0].copy_(drawn) if is_mutating(op) else _copied(drawn)


def _copied(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(value.detach() if isinstance(value, Tensor) else value for value in result)
    return result.clone()
