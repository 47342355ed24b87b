"""`compile_train_step`: one graph where that loses nothing, and separate graphs where it would."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.dynamo import FailOnRecompileLimitHit, TorchDynamoException, TorchRuntimeError
from compiled_optim._torch.features import TRACED_BACKWARD
from compiled_optim._torch.optimizer import has_hooks, mark_stepped
from compiled_optim._torch.tensors import has_gradient_hooks
from compiled_optim.frontends import method
from compiled_optim.frontends.compile_step import compile_step, executor_of
from compiled_optim.frontends.whole_graph import WholeGraph
from compiled_optim.ir import layout
from compiled_optim.targets.base import is_disabled, summary


def compile_train_step(
    fn: Callable[..., Tensor], optimizer: torch.optim.Optimizer, *, scaler: Any = None, accumulate: int = 1
) -> Callable[..., Tensor]:
    """Return `train(*batch)`, which runs `fn(*batch)`, backward, the step and zeroing, and returns the loss.

    Target, clipping and strictness are those of `compile_step`, which is applied if it has not been.

    Args:
        scaler: our `GradScaler`; it is stepped and updated too.
        accumulate: update on every this many calls, with the mean of their gradients.
    """
    if not callable(fn):
        raise TypeError(f"Expected a function that returns the loss, but got {type(fn).__name__}")
    if isinstance(accumulate, bool) or not isinstance(accumulate, int) or accumulate < 1:
        raise ValueError(f"accumulate must be a positive integer, but is {accumulate!r}")
    if getattr(optimizer, "use_decoupled_grad", False):
        raise ValueError("compile_train_step makes .grad, which use_decoupled_grad=True does not read")
    scaler = method.require_scaler(scaler)
    if executor_of(optimizer) is None:
        compile_step(optimizer)
    return _TrainStep(fn, optimizer, scaler, accumulate)


class _TrainStep:
    def __init__(self, fn: Callable[..., Tensor], optimizer: Any, scaler: Any, accumulate: int) -> None:
        self._fn, self._optimizer, self._scaler, self._accumulate = fn, optimizer, scaler, accumulate
        self._calls = 0
        self._executor: Any = None
        self._whole: WholeGraph | None = None
        self._forward: Callable[..., Tensor] | None = None
        self._untraceable: str | None = None
        self._accumulators_are_free = False

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        executor: Any = executor_of(self._optimizer)
        if executor is not self._executor:  # Compiled again, with other settings.
            self._executor, self._whole, self._forward = executor, None, None
        updates = (self._calls + 1) % self._accumulate == 0
        loss, has_stepped = self._backward((args, kwargs), updates)
        if updates and not has_stepped:
            self._scaler.minimize(self._optimizer) if self._scaler else self._optimizer.step()
            self._optimizer.zero_grad(set_to_none=True)
        self._calls += 1
        mark_stepped(self._optimizer)
        return loss

    def _backward(self, batch: Any, updates: bool) -> tuple[Tensor, bool]:
        """Returns the loss, and whether the step has been taken too."""
        if is_disabled() or self._executor.target == "eager":
            return self._through_autograd(self._fn, batch), False
        params = [p for group in self._optimizer.param_groups for p in group["params"] if p.requires_grad]
        reason = self._untraceable or self._why_separate(params)
        if reason is None:
            settings = self._optimizer, self._executor, self._fn, self._accumulate, self._scaler
            self._whole = self._whole or WholeGraph(*settings)
            try:
                return self._whole.run(batch, params, updates)
            except TorchRuntimeError:
                raise  # The user's own error, such as a batch of the wrong shape.
            except (TorchDynamoException, FailOnRecompileLimitHit) as error:
                # These come from compiling, so nothing has run.
                reason = self._untraceable = summary(getattr(error, "inner_exception", error))
        if self._executor.strict:
            raise RuntimeError(f"strict=True, and the training step cannot be one graph: {reason}")
        self._executor.note(f"running the model and the update as separate graphs: {reason}")
        if self._forward is None:
            target = self._executor.target_for(params[0].device if params else torch.device("cpu"))
            self._forward = torch.compile(self._fn, backend=target.graph_backend())
        return self._through_autograd(self._forward, batch), False

    def _through_autograd(self, forward: Any, batch: Any) -> Tensor:
        with torch.enable_grad():
            loss = forward(*batch[0], **batch[1])
            ((self._scaler.scale(loss) if self._scaler else loss) / self._accumulate).backward()
        return loss.detach()

    def _why_separate(self, params: list[Tensor]) -> str | None:
        """In one graph no gradient passes through `.grad`, so whatever waits for it there would never run."""
        optimizer = self._optimizer
        if not method.has_our_step(optimizer) or any(g.get("differentiable") for g in optimizer.param_groups):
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
