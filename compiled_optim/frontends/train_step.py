"""`compile_train_step`: one graph where that loses nothing, and separate graphs where it would."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.dynamo import (
    FailOnRecompileLimitHit,
    TorchDynamoException,
    TorchRuntimeError,
    failing_line,
)
from compiled_optim._torch.features import TRACED_BACKWARD
from compiled_optim._torch.optimizer import has_hooks, mark_stepped
from compiled_optim._torch.tensors import has_gradient_hooks
from compiled_optim.frontends import method
from compiled_optim.frontends.compile_step import compile_step, executor_of
from compiled_optim.frontends.whole_graph import WholeGraph, detached, loss_in
from compiled_optim.ir import layout
from compiled_optim.step.begin import begin
from compiled_optim.targets.base import is_disabled, summary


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
        self._calls = 0
        self._executor: Any = None
        self._whole: WholeGraph | None = None
        self._forward: Callable[..., Any] | None = None
        self._untraceable: str | None = None
        self._accumulators_are_free = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        executor: Any = executor_of(self._optimizers[0])
        if executor is not self._executor:  # Compiled again, with other settings.
            self._executor, self._whole, self._forward = executor, None, None
        updates = (self._calls + 1) % self._accumulate == 0
        for optimizer in self._optimizers if updates else ():
            if hasattr(optimizer, "_optimizer_spec"):
                begin(optimizer)  # It may refuse.
        outputs, has_stepped = self._backward((args, kwargs), updates)
        if updates and not has_stepped:
            for optimizer in self._optimizers:
                self._scaler.step(optimizer) if self._scaler else optimizer.step()
                optimizer.zero_grad(set_to_none=True)
            if self._scaler:
                self._scaler.update()
        self._calls += 1
        for optimizer in self._optimizers:
            mark_stepped(optimizer)
        return outputs

    def _backward(self, batch: Any, updates: bool) -> tuple[Any, bool]:
        """Returns the function's outputs, and whether the step has been taken too."""
        if is_disabled() or self._executor.target == "eager":
            return self._through_autograd(self._fn, batch), False
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        params = [param for group in groups for param in group["params"] if param.requires_grad]
        reason = self._untraceable or self._why_separate(params)
        if reason is None:
            settings = self._optimizers[0], self._executor, self._fn, self._accumulate, self._scaler
            self._whole = self._whole or WholeGraph(*settings)
            try:
                return self._whole.run(batch, params, updates and len(self._optimizers) == 1)
            except TorchRuntimeError:
                raise  # The user's own error, such as a batch of the wrong shape.
            except (TorchDynamoException, FailOnRecompileLimitHit) as error:
                # These come from compiling, so nothing has run.
                reason, place = summary(getattr(error, "inner_exception", error)), failing_line(error)
                reason = self._untraceable = f"at {place}: {reason}" if place else reason
        if self._executor.strict:
            raise RuntimeError(f"strict=True, and the training step cannot be one graph: {reason}")
        self._executor.note(f"running the model and the update as separate graphs: {reason}")
        if self._forward is None:
            target = self._executor.target_for(params[0].device if params else torch.device("cpu"))
            self._forward = torch.compile(self._fn, backend=target.graph_backend())
        return self._through_autograd(self._forward, batch), False

    def _through_autograd(self, forward: Any, batch: Any) -> Any:
        with torch.enable_grad():
            loss = loss_in(outputs := forward(*batch[0], **batch[1]))
            ((self._scaler.scale(loss) if self._scaler else loss) / self._accumulate).backward()
        return detached(outputs)

    def _why_separate(self, params: list[Tensor]) -> str | None:
        """In one graph no gradient passes through `.grad`, so whatever waits for it there would never run."""
        for optimizer in self._optimizers:
            if not method.has_our_step(optimizer) or any(
                g.get("differentiable") for g in optimizer.param_groups
            ):
                return f"{type(optimizer).__name__} has a step of its own"
            if has_hooks(optimizer):
                return "the optimizer has step hooks"
        if any(map(has_gradient_hooks, params)):
            return "a parameter has a gradient hook"
        if not self._accumulators_are_free:
            if reason := next(filter(None, (layout.why_unreachable((param,)) for param in params)), None):
                return reason
            if any(map(_accumulator_is_held, params)):
                return "DistributedDataParallel, a hook or a live autograd graph holds a gradient node"
            self._accumulators_are_free = True
        return TRACED_BACKWARD.why_missing


def _accumulator_is_held(param: Tensor) -> bool:
    """Hooks on the node that accumulates `.grad` cannot be listed, but they last only while it is held."""
    if not param.is_leaf:
        return True

    def metadata() -> Any:
        return torch.autograd.graph.get_gradient_edge(param).node.metadata

    # A mark survives only if someone else keeps the node alive in between.
    with torch.enable_grad():
        metadata()["compiled_optim"] = True
        return metadata().pop("compiled_optim", False)
