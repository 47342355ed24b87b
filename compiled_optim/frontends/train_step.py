"""`compile_train_step`: its arguments, and when a call updates."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_optim.frontends import wrappers
from compiled_optim.frontends.compile_step import compile_step, executor_of
from compiled_optim.frontends.training.accumulation import Accumulation
from compiled_optim.frontends.training.call import Call
from compiled_optim.frontends.training.runner import Runner
from compiled_optim.state.groups import params_of
from compiled_optim.step.stepper import steps_in_backward


def compile_train_step(
    fn: Callable[..., Any],
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
    *,
    scaler: Any = None,
    accumulate: int = 1,
    scheduler: Any = None,
    weight: Callable[..., Tensor | float] | None = None,
    sync_each_batch: bool = False,
) -> "TrainStep":
    """Return `train(*batch)`, which runs `fn(*batch)`, backward, the step and zeroing.

    Target, clipping and strictness are those of `compile_step`, which is applied if it has not been.

    Args:
        fn: returns the loss, a tuple that starts with it, or an object with a "loss" key or field. `train`
            returns the same, detached.
        optimizer: one, or a list of optimizers for different parameters.
        scaler: our `GradScaler`; it is stepped and updated too.
        accumulate: update on every this many calls, with the mean of their gradients.
        scheduler: one or a list, stepped after each update that is not skipped.
        weight: `weight(*batch)` gives a batch's weight in the mean over calls and ranks, such as its tokens.
        sync_each_batch: communicate gradients in every call, and not only once for each update.

    Example:
        >>> train = co.compile_train_step(lambda batch: model(batch).square().mean(), optimizer)
        >>> loss = train(batch)
    """
    if not callable(fn):
        raise TypeError(f"Expected a function that returns the loss, but got {type(fn).__name__}")
    if weight is not None and not callable(weight):
        raise TypeError(f"weight must be a function of the batch, but is {weight!r}")
    if isinstance(accumulate, bool) or not isinstance(accumulate, int) or accumulate < 1:
        raise ValueError(f"accumulate must be a positive integer, but is {accumulate!r}")
    if sync_each_batch not in (False, True):
        raise ValueError(f"sync_each_batch must be False or True, but is {sync_each_batch!r}")
    if not (given := _listed(optimizer)):
        raise ValueError("compile_train_step needs at least one optimizer")
    if any(getattr(each, "use_decoupled_grad", False) for each in given):
        raise ValueError("compile_train_step makes .grad, which use_decoupled_grad=True does not read")
    uncompiled = [each for each in given if executor_of(each) is None]
    held = [set(params_of(each)) for each in given]
    if sum(map(len, held)) != len(set().union(*held)):
        raise ValueError("A parameter belongs to more than one of the optimizers")
    if (gradient_state := wrappers.accumulation_of(given[0])) is not None:
        if accumulate > 1:
            raise ValueError(
                "Accelerate already accumulates, by gradient_accumulation_steps. Drop accumulate"
            )
        accumulate = gradient_state.num_steps
        sync_each_batch = sync_each_batch or gradient_state.plugin_kwargs.get("sync_each_batch", False)
    runner = Runner(fn, given, scaler, accumulate)
    schedules = [] if scheduler is None else [_paired(each, runner.optimizers) for each in _listed(scheduler)]
    for each in uncompiled:
        compile_step(each)
    accumulation = Accumulation(accumulate, runner, weight is not None, sync_each_batch)
    return TrainStep(runner, accumulation, schedules, weight, gradient_state)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _paired(scheduler: Any, optimizers: list[Any]) -> tuple[Any, Any]:
    """The scheduler and its optimizer."""
    inner = getattr(scheduler, "scheduler", scheduler)  # Accelerate wraps it.
    if isinstance(inner, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise ValueError("ReduceLROnPlateau needs a metric, so step it yourself")
    if not hasattr(inner, "optimizer") or not hasattr(scheduler, "step"):
        raise TypeError(f"Expected a learning-rate scheduler, but got {type(scheduler).__name__}")
    if type(inner).__module__.startswith("timm."):
        raise ValueError("timm's schedulers need the epoch or the update's number, so step it yourself")
    if (optimizer := wrappers.innermost(inner.optimizer)) not in optimizers:
        raise ValueError("The scheduler belongs to another optimizer")
    return scheduler, optimizer


class TrainStep:
    """What `compile_train_step` returns. Call it with a batch."""

    def __init__(
        self,
        runner: Runner,
        accumulation: Accumulation,
        schedules: list[tuple[Any, Any]],
        weight: Callable[..., Any] | None,
        gradient_state: Any,
    ) -> None:
        self._runner, self._accumulation, self._schedules = runner, accumulation, schedules
        self._weight, self._gradient_state = weight, gradient_state
        # Whether the last call or `flush` updated. An update that an overflow skips counts.
        self.has_updated = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        runner, accumulation = self._runner, self._accumulation
        self.has_updated = False
        if (runner.scaler or accumulation.length > 1) and any(map(steps_in_backward, runner.optimizers)):
            raise ValueError("step_in_backward cannot serve compile_train_step with a scaler or accumulate")
        with accumulation.resumed():
            updates = (
                accumulation.is_last_call()
                if self._gradient_state is None
                else self._gradient_state.sync_gradients
            )
            call = runner.begin(updates)
            call.adds = accumulation.calls > 0
            call.defers = not updates and not accumulation.syncs_each_batch
            accumulation.announce_call(call)
            if self._weight is not None:
                call = accumulation.weighted(call, _checked_weight(self._weight(*args, **kwargs)))
            outputs = runner.run((args, kwargs), call)
            accumulation.count(call)
        if updates:
            self._end(call)
        return outputs

    def flush(self) -> None:
        """Update now, with the mean of the calls so far. It does nothing if there were none.

        Every rank must call it.
        """
        accumulation, self.has_updated = self._accumulation, False
        with accumulation.resumed():
            if not (calls := accumulation.announce_flush()):
                return
            call = self._runner.begin(updates=True)
            call.factor = accumulation.flushing_factor(call, calls)
            accumulation.reduce()
            self._runner.update(call)
            accumulation.count(call)
        self._end(call)

    def _end(self, call: Call) -> None:
        self.has_updated = True
        for scheduler, optimizer in self._schedules:
            if not call.has_skipped(optimizer):
                scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        """The place within an accumulation, and copies of this rank's sums so far."""
        return self._accumulation.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Go on with a saved accumulation. It replaces the parameters' gradients."""
        self._accumulation.load_state_dict(saved)


def _checked_weight(value: Any) -> Tensor:
    """A value on a device is not checked, since the host would have to wait for it."""
    try:
        is_on_device = isinstance(value, Tensor) and not value.is_cpu
        is_valid = value.numel() == 1 if is_on_device else bool(0 <= value < float("inf"))
    except (TypeError, ValueError, RuntimeError):
        is_valid = False
    if not is_valid:
        raise ValueError(f"weight must give one number that is not negative or infinite, but gave {value!r}")
    weight = value if isinstance(value, Tensor) else torch.as_tensor(value, device="cpu")
    return weight.detach().float().reshape(())
