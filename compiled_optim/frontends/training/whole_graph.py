"""The first rung: forward and backward as one graph, and on Ascend the update too."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from compiled_optim._torch.dynamo import private_copy, tracing_models
from compiled_optim._torch.inductor import KEEP_TEMPORARIES
from compiled_optim._torch.tracing import fakes_of, no_autocast
from compiled_optim.frontends.dynamo.compiled_graph import RecordingBackend
from compiled_optim.frontends.training.call import Call, store_gradients
from compiled_optim.frontends.training.joined_step import JoinedStep
from compiled_optim.frontends.training.joint import held_tensors, objective, trace_joint
from compiled_optim.frontends.training.ladder import MOST_TRACES
from compiled_optim.frontends.training.outputs import loss_in
from compiled_optim.step.execute import Executor
from compiled_optim.targets.base import Target


def _forward(fn: Callable[..., Any], batch: Any, scale: Tensor | None, divisor: int) -> Any:
    outputs = fn(*batch[0], **batch[1])
    loss = loss_in(outputs) if scale is None else loss_in(outputs) * scale
    objective(loss if divisor == 1 else loss / divisor)
    return outputs


class WholeGraph:
    """Dynamo traces and guards the forward pass. The function that replaces its graph also runs the rest."""

    def __init__(self, fn: Callable[..., Any], divisor: int, executor: Executor, target: Target) -> None:
        self._fn, self._divisor, self._executor, self._target = fn, divisor, executor, target
        self._recorder = RecordingBackend(executor, KEEP_TEMPORARIES)
        dynamic = False if target.joins_graphs else None
        self._compiled = torch.compile(
            private_copy(_forward), backend=self._backend, fullgraph=True, dynamic=dynamic
        )
        self._call: Any = None

    def run(self, batch: Any, call: Call) -> Any:
        """Returns the function's outputs. Unless the graph has stepped, `.grad` has the gradients."""
        self._call = call
        try:
            with tracing_models(MOST_TRACES):
                return self._compiled(self._fn, batch, call.loss_scale(), self._divisor)
        finally:
            self._call = None

    def _backend(self, forward: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        self._call.require_no_deferred_writes(holds_update=self._target.joins_graphs)
        held = list(held_tensors(forward).values())
        if self._target.joins_graphs:
            step = JoinedStep(forward, self._executor)
            return lambda *args: step.run([*args, *held], self._call)
        # Sizes may be symbolic here, and Dynamo takes guards on them only until its backend returns.
        examples = [*example_inputs, *held]
        joint = trace_joint(forward, fakes_of(examples, is_static=False))
        self._call.require_optimized(examples, joint.trained, joint.written)
        with torch.no_grad(), no_autocast():
            compiled = self._recorder(joint.graph, examples)

        def run(*args: Any) -> Any:
            inputs = [*args, *held]
            self._call.require_optimized(inputs, joint.trained, joint.written)
            with torch.no_grad(), no_autocast():
                results = compiled(*inputs)
            self._recorder.publish()
            outputs, grads = joint.split(results)
            store_gradients([inputs[place] for place in joint.trained], grads, [*inputs, *outputs])
            return outputs

        return run
