"""`compile_train_step`, and its ladder: one graph, then separate graphs, then the eager model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.dynamo import FailOnRecompileLimitHit, TorchDynamoException, TorchRuntimeError
from compiled_optim._torch.optimizer import has_hooks, mark_stepped
from compiled_optim._torch.tensors import has_gradient_hooks
from compiled_optim.frontends import method, peers
from compiled_optim.frontends.compile_step import compile_step, executor_of
from compiled_optim.frontends.training.accumulation import Accumulation
from compiled_optim.frontends.training.call import Call, NotOneGraph
from compiled_optim.frontends.training.ladder import (
    EAGER_MODEL,
    ONE_GRAPH,
    SEPARATE_GRAPHS,
    Ladder,
    Rung,
    rung_after,
)
from compiled_optim.frontends.training.separate_graphs import SeparateGraphs, loss_and_outputs
from compiled_optim.frontends.training.whole_graph import WholeGraph
from compiled_optim.ir import layout
from compiled_optim.step.begin import begin
from compiled_optim.step.execute import Executor
from compiled_optim.step.stepper import steps_in_backward
from compiled_optim.targets.base import Target, is_disabled


def compile_train_step(
    fn: Callable[..., Any],
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
    *,
    scaler: Any = None,
    accumulate: int = 1,
) -> Callable[..., Any]:
    """Return `train(*batch)`, which runs `fn(*batch)`, backward, the step and zeroing.

    Target, clipping and strictness are those of `compile_step`, which is applied if it has not been.

    Args:
        fn: returns the loss, a tuple that starts with it, or a dict with "loss". `train` returns the same,
            detached.
        optimizer: one, or a list of optimizers for different parameters.
        scaler: our `GradScaler`; it is stepped and updated too.
        accumulate: update on every this many calls, with the mean of their gradients.

    Example:
        >>> train = co.compile_train_step(lambda batch: model(batch).square().mean(), optimizer)
        >>> loss = train(batch)
    """
    if not callable(fn):
        raise TypeError(f"Expected a function that returns the loss, but got {type(fn).__name__}")
    if isinstance(accumulate, bool) or not isinstance(accumulate, int) or accumulate < 1:
        raise ValueError(f"accumulate must be a positive integer, but is {accumulate!r}")
    optimizers: Any = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    if not optimizers:
        raise ValueError("compile_train_step needs at least one optimizer")
    if any(getattr(own, "use_decoupled_grad", False) for own in optimizers):
        raise ValueError("compile_train_step makes .grad, which use_decoupled_grad=True does not read")
    scaler, uncompiled = (
        method.require_scaler(scaler),
        [own for own in optimizers if executor_of(own) is None],
    )
    owned = [{param for group in own.param_groups for param in group["params"]} for own in optimizers]
    if sum(map(len, owned)) != len(set().union(*owned)):
        raise ValueError("A parameter belongs to more than one of the optimizers")
    for own in uncompiled:
        compile_step(own)
    return _TrainStep(fn, optimizers, scaler, accumulate)


class _TrainStep:
    """The first optimizer's target and strictness hold for the model's graph."""

    def __init__(self, fn: Callable[..., Any], optimizers: list[Any], scaler: Any, accumulate: int) -> None:
        self._fn, self._optimizers, self._scaler, self._accumulate = fn, optimizers, scaler, accumulate
        self._accumulation = Accumulation(accumulate)
        self._accumulators_are_free = False
        self._settings: tuple[Executor, Target] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        updates = self._accumulation.is_last_call()
        steps = [begin(own) for own in self._optimizers if updates and _has_rule(own)]
        if (self._scaler or self._accumulate > 1) and any(map(steps_in_backward, self._optimizers)):
            raise ValueError("step_in_backward cannot serve compile_train_step with a scaler or accumulate")
        params = [param for param in self._params() if param.requires_grad]
        step = steps[0] if steps and len(self._optimizers) == 1 else None
        call = Call(self._optimizers, params, self._scaler, step)
        with torch.enable_grad():
            outputs = self._backward((args, kwargs), call)
        if updates and not call.has_stepped:
            for optimizer in self._optimizers:
                self._scaler.step(optimizer) if self._scaler else optimizer.step()
                optimizer.zero_grad(set_to_none=True)
            if self._scaler:
                self._scaler.update()
        self._accumulation.count_call(params)
        for optimizer in self._optimizers:
            mark_stepped(optimizer)
        return outputs

    def state_dict(self) -> dict[str, Any]:
        """The place within an accumulation, and copies of its sums so far."""
        return self._accumulation.state_dict(self._params())

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Go on with a saved accumulation. It replaces the parameters' gradients."""
        self._accumulation.load_state_dict(saved, self._params())

    def _params(self) -> list[Tensor]:
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        return [param for group in groups for param in group["params"]]

    def _backward(self, batch: Any, call: Call) -> Any:
        """Run forward and backward on the highest rung that takes this batch, and return the outputs."""
        executor: Any = executor_of(self._optimizers[0])
        if is_disabled() or executor.target == "eager":
            return self._through_autograd(*loss_and_outputs(self._fn, batch))
        if not call.params:
            raise RuntimeError("None of the optimizer's parameters requires a gradient")
        self._prepare(executor, executor.target_for(call.params[0].device))
        shape, cause = self._ladder.shape_of(batch), None
        rung = lasting = self._ladder.rung_of(shape)
        if rung.name == ONE_GRAPH and (obstacle := self._why_separate(call.params)):
            rung = Rung(SEPARATE_GRAPHS, obstacle)  # It does not last: a hook can be removed.
        if rung.name == ONE_GRAPH:
            try:
                outputs = self._whole.run(batch, call)
                self._ladder.remember(shape, rung)
                return outputs
            except (NotOneGraph, TorchDynamoException, FailOnRecompileLimitHit) as error:  # Nothing has run.
                if executor.strict and isinstance(error, TorchRuntimeError):
                    raise  # The user's own error, such as a batch of the wrong shape.
                rung = lasting = rung_after(cause := error)
        if executor.strict:
            message = f"strict=True, and the training step cannot be one graph: {rung.reason}"
            raise RuntimeError(message) from cause
        if rung.name == EAGER_MODEL:
            loss, outputs = loss_and_outputs(self._fn, batch)
        else:
            loss, outputs, refusal = self._separate.run(batch)
            if refusal is not None:
                rung = lasting = Rung(EAGER_MODEL, refusal)
        # Only now, since a batch on which the function itself raises says nothing about the next.
        executor.note(f"running {rung.name}: {rung.reason}")
        self._ladder.remember(shape, lasting)
        return self._through_autograd(loss, outputs)

    def _prepare(self, executor: Executor, target: Target) -> None:
        """Start afresh if the step has been compiled again, or the model has moved to another device."""
        if self._settings != (executor, target):
            target.graph_backend()  # torchair then installs its fake kernels, which Dynamo must already see.
            self._whole = WholeGraph(self._fn, self._accumulate, executor, target)
            self._separate = SeparateGraphs(self._fn, target)
            self._settings, self._ladder = (executor, target), Ladder(is_static=target.joins_graphs)

    def _through_autograd(self, loss: Tensor, outputs: Any) -> Any:
        ((self._scaler.scale(loss) if self._scaler else loss) / self._accumulate).backward()
        return outputs

    def _why_separate(self, params: list[Tensor]) -> str | None:
        """In one graph no gradient passes through `.grad`, so whatever waits for it there would never run."""
        for optimizer in self._optimizers:
            if not method.has_our_step(optimizer) or any(
                g.get("differentiable") for g in optimizer.param_groups
            ):
                return f"{type(optimizer).__name__} has a step of its own"
            if has_hooks(optimizer):
                return "the optimizer has step hooks"
            if reason := peers.why_no_graph(optimizer, self._scaler is not None):
                return reason
        if any(map(has_gradient_hooks, params)):
            return "a parameter has a gradient hook"
        if not self._accumulators_are_free:
            if reason := next(filter(None, (layout.why_unreachable((param,)) for param in params)), None):
                return reason
            if any(map(_accumulator_is_held, params)):
                return "DistributedDataParallel, a hook or a live autograd graph holds a gradient node"
            self._accumulators_are_free = True
        return None


def _has_rule(optimizer: Any) -> bool:
    return hasattr(optimizer, "_optimizer_spec") or method.has_our_step(optimizer)


def _accumulator_is_held(param: Tensor) -> bool:
    """Hooks on the node that accumulates `.grad` cannot be listed, but they last only while it is held."""
    if not param.is_leaf:
        return True

    def metadata() -> Any:
        return torch.autograd.graph.get_gradient_edge(param).node.metadata

    # A mark survives only if someone else keeps the node alive in between.
    metadata()["compiled_optim"] = True
    return metadata().pop("compiled_optim", False)
