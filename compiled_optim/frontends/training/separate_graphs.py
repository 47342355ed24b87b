"""The second rung: the model compiled as `torch.compile` would, with autograd between its graphs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from compiled_optim._torch.dynamo import RestartAnalysis, private_copy, raising_errors, tracing_models
from compiled_optim._torch.inductor import retaining_buffers
from compiled_optim.frontends.training.joint import held_tensors
from compiled_optim.frontends.training.ladder import MOST_TRACES
from compiled_optim.frontends.training.outputs import detached, loss_in
from compiled_optim.frontends.training.reach import is_tracked, outside_checkpoints, with_eager_gradients
from compiled_optim.frontends.training.rehearsal import can_rehearse, rehearsal
from compiled_optim.targets.base import Target, summary


def loss_and_outputs(fn: Callable[..., Any], batch: Any) -> tuple[Tensor, Any]:
    outputs = fn(*batch[0], **batch[1])
    return loss_in(outputs), detached(outputs)


class SeparateGraphs:
    """Compiles the model with graph breaks.

    A graph that fails to compile runs eagerly, so nothing runs twice.
    """

    def __init__(self, fn: Callable[..., Any], target: Target) -> None:
        self._fn, self._target = fn, target
        dynamic = False if target.joins_graphs else None
        self._compile = functools.cache(
            functools.partial(torch.compile, backend=self._backend, dynamic=dynamic)
        )
        self._compiled = self._compile(private_copy(loss_and_outputs))
        self._refusal: str | None = None

    def run(self, batch: Any) -> tuple[Tensor, Any, str | None]:
        """Returns the loss, the outputs, and why a graph ran eagerly if one did."""
        self._refusal = None
        with raising_errors(False), tracing_models(MOST_TRACES), retaining_buffers():
            loss, outputs = self._compiled(self._fn, batch)
        return loss, outputs, self._refusal

    @contextlib.contextmanager
    def compiling(self, blocks: list[torch.nn.Module]) -> Iterator[None]:
        """A context for both passes, in which these modules compile themselves.

        Under gradient checkpointing, Dynamo does not look at a block whose hooks it cannot trace.
        """
        with contextlib.ExitStack() as stack:
            for block in (block for block in blocks if "forward" not in vars(block)):
                block.forward = self._compile(block.forward)
                stack.callback(delattr, block, "forward")
            if blocks:
                stack.enter_context(raising_errors(False))
                stack.enter_context(tracing_models(MOST_TRACES))
            yield

    def _backend(self, graph: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        refusal, is_proven = None, not self._target.joins_graphs
        try:
            compiled = with_eager_gradients(graph, example_inputs, self._target.graph_backend())
        except Exception as error:  # Compilers fail in many ways.
            if isinstance(error, RestartAnalysis | Warning):
                raise
            refusal = summary(error)

        def run(*inputs: Any) -> Any:
            nonlocal refusal, is_proven
            if not (refusal or is_proven) and can_rehearse(graph, inputs):
                refusal, is_proven = _rehearse(compiled, inputs, list(held_tensors(graph).values())), True
            self._refusal = self._refusal or refusal
            return graph.forward(*inputs) if refusal else compiled(*inputs)

        return run


def _rehearse(compiled: Callable[..., Any], inputs: Sequence[Any], held: list[Tensor]) -> str | None:
    """Run a graph and its backward, which compiles only then, on copies. Returns why that failed, or None."""
    # What the graph holds cannot be swapped for stand-ins.
    buffers = [
        (tensor, tensor.detach().clone()) for tensor in held if not isinstance(tensor, torch.nn.Parameter)
    ]
    try:
        with rehearsal(inputs) as stand_ins, outside_checkpoints():
            sources, outputs = _tracked([*stand_ins, *held]), _tracked(compiled(*stand_ins))
            if outputs:
                torch.autograd.grad(outputs, sources, list(map(torch.zeros_like, outputs)), allow_unused=True)
    except Exception as error:
        return summary(error)
    finally:
        for tensor, before in buffers:
            tensor.data.copy_(before)
    return None


def _tracked(values: Sequence[Any]) -> list[Tensor]:
    return [value for value in values if is_tracked(value)]
