"""`step_in_backward`: gradients are used, and freed, a bucket at a time as the backward pass makes them."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.clipping import watch_clipping
from compiled_optim._torch.dynamo import untraced
from compiled_optim._torch.optimizer import after_backward, has_pre_hooks
from compiled_optim._torch.tensors import version_of
from compiled_optim.frontends import method, peers, wrappers
from compiled_optim.frontends.compile_step import compile_step, executor_of
from compiled_optim.frontends.scaled_backward import is_loss_scaled, watch_scalers
from compiled_optim.state.spec import spec_of
from compiled_optim.state.validate import describe
from compiled_optim.step.begin import Step, begin
from compiled_optim.step.execute import Executor
from compiled_optim.step.report import BucketReport
from compiled_optim.step.scaling import GradScaling
from compiled_optim.step.stepper import stepper_of


def step_in_backward(optimizer: torch.optim.Optimizer, bucket_bytes: int = 1 << 25) -> "InBackward":
    """Update each weight during the backward pass, so that its gradient need not outlive it.

    The loop stays as it is: `optimizer.step()` must still follow each backward pass. `compile_step` is
    applied if it has not been. What needs all gradients at once is refused, such as clipping or a scaler.

    Args:
        bucket_bytes: gradients wait until they take this much memory together.

    Example:
        >>> handle = co.step_in_backward(optimizer)
        >>> with handle.accumulating():
        ...     loss_of(batches[0]).backward()
        >>> loss_of(batches[1]).backward()
        >>> optimizer.step()
        >>> handle.remove()
    """
    if isinstance(bucket_bytes, bool) or not isinstance(bucket_bytes, int) or bucket_bytes < 0:
        raise ValueError(f"bucket_bytes must be an integer that is not negative, but is {bucket_bytes!r}")
    if executor_of(optimizer) is None and wrappers.inside(optimizer) is None:
        compile_step(optimizer)
    _refuse_what_needs_all_gradients(optimizer)
    if stepper_of(optimizer).steps_in_backward:
        raise ValueError("This optimizer already steps in backward. Remove the earlier handle first")
    return InBackward(optimizer, bucket_bytes)


def _refuse_what_needs_all_gradients(optimizer: Any) -> None:
    stepper, distributed = stepper_of(optimizer), torch.distributed
    has_peers = (
        distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    )
    name = type(optimizer).__name__
    for is_there, what in (
        (wrappers.inside(optimizer) is not None, f"{name}, which wraps the step"),
        (not method.has_our_step(optimizer), f"{name}, which has a step of its own"),
        (has_peers, "DistributedDataParallel or FSDP, which reduce a gradient after it has arrived"),
        (stepper.max_grad_norm is not None, "max_grad_norm, which needs all gradients first"),
        (stepper.skip_nonfinite, "skip_nonfinite, which needs all gradients first"),
        (has_pre_hooks(optimizer), "a step pre-hook, which would run after the update"),
        (getattr(optimizer, "use_decoupled_grad", False), "use_decoupled_grad, which backward does not make"),
        (any(group.get("differentiable") for group in optimizer.param_groups), "differentiable=True"),
    ):
        if is_there:
            raise ValueError(f"step_in_backward cannot serve {what}")
    peers.why_no_graph(optimizer, False)  # It raises if a single rank's FSDP has joined weights into one.


def _options_of(optimizer: Any, number: int) -> dict[str, Any]:
    """A group's options in a form that shows any change, without reading a value from a device."""

    def frozen(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.tolist() if value.is_cpu else (id(value), version_of(value))
        if isinstance(value, list | tuple):
            return list(map(frozen, value))
        return value.tolist() if hasattr(value, "tolist") else value

    # The closing step advances the counts.
    others = "params", "param_names", *spec_of(optimizer).group_counts
    return {
        name: frozen(value) for name, value in optimizer.param_groups[number].items() if name not in others
    }


class InBackward:
    """The handle that `step_in_backward` returns."""

    def __init__(self, optimizer: Any, bucket_bytes: int) -> None:
        self._optimizer, self._bucket_bytes = optimizer, bucket_bytes
        # By the number of the group, the places of the parameters that wait.
        self._waiting: dict[int, list[int]] = {}
        self._waiting_bytes = 0
        # The places of those whose gradient has been taken since the last `step`.
        self._taken: set[tuple[int, int]] = set()
        # The step that the waiting parameters belong to. `optimizer.step()` ends it.
        self._step: Step | None = None
        # What has run for it so far, for `explain`.
        self._reports: list[BucketReport] = []
        self._is_accumulating = False
        # Autograd has a thread for each device.
        self._lock = threading.Lock()
        self._hooks = [optimizer.register_step_post_hook(lambda *_: self._end_iteration())]
        for number, group in enumerate(optimizer.param_groups):
            for place, param in enumerate(group["params"]):
                if param.requires_grad:
                    hook = functools.partial(self._arrived, number, place)
                    self._hooks.append(param.register_post_accumulate_grad_hook(hook))
        # The options that those updates used, by the number of the group.
        self._used: dict[int, dict[str, Any]] = {}
        # The watcher must not keep the optimizer alive.
        refuse = weakref.WeakMethod(self._refuse_clipping)
        self._stop_watching = weakref.finalize(
            self, watch_clipping(lambda params: (r := refuse()) and r(params))
        )
        watch_scalers()
        stepper_of(optimizer).steps_in_backward = True

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Inside it, a backward pass only adds to the gradients."""
        before, self._is_accumulating = self._is_accumulating, True
        try:
            yield
        finally:
            self._is_accumulating = before

    def remove(self) -> None:
        """Go back to ordinary steps."""
        if self._hooks:
            stepper_of(self._optimizer).steps_in_backward = False
            self._forget()
            self._stop_watching()
        while self._hooks:
            self._hooks.pop().remove()

    @untraced("the step runs between graphs")
    def _arrived(self, number: int, place: int, param: Tensor) -> None:
        groups = self._optimizer.param_groups
        if self._is_accumulating or param.grad is None:
            return
        if place >= len(listed := groups[number]["params"]) or listed[place] is not param:
            raise RuntimeError(
                "The optimizer's parameters have changed. Remove the handle, and make a new one"
            )
        with self._lock:
            if (number, place) in self._taken:
                raise RuntimeError(
                    f"{describe(groups, param)} has a second gradient, but has already been updated. "
                    "Call step() after each backward pass, or use accumulating(). "
                    "Reentrant checkpointing cannot be used with shared weights"
                )
            if is_loss_scaled():
                raise RuntimeError(
                    "step_in_backward cannot serve a GradScaler, which needs all gradients first"
                )
            if not self._waiting:
                _refuse_what_needs_all_gradients(self._optimizer)
                self._step = begin(self._optimizer)
                self._step.stepper.unfinished = self._step.bookkeeping
                after_backward(self._update)
            self._taken.add((number, place))
            self._waiting.setdefault(number, []).append(place)
            self._waiting_bytes += param.numel() * param.grad.element_size()
        if self._waiting_bytes >= self._bucket_bytes:
            self._update()

    @torch.no_grad()
    def _update(self) -> None:
        with self._lock:
            waiting, self._waiting, self._waiting_bytes = self._waiting, {}, 0
            step = self._step
            # Gradients that only make state are left to `optimizer.step()`, which sees them all.
            if step is None or not waiting or step.bookkeeping.only_makes_state():
                return
            if slices := step.select(only=waiting):
                executor = step.stepper.executor(self._optimizer)
                step.stepper.update(slices, GradScaling(), executor)
                self._reports += executor.last
            for number in waiting.keys() - self._used.keys():
                self._used[number] = _options_of(self._optimizer, number)
            for param in (param for part in slices for param in part.params):
                param.grad = None

    def _refuse_clipping(self, params: list[Tensor]) -> None:
        groups = self._optimizer.param_groups
        if self._used and not {groups[number]["params"][place] for number, place in self._taken}.isdisjoint(
            params
        ):
            raise RuntimeError(
                "step_in_backward cannot serve clip_grad_norm_: backward has already stepped, unclipped"
            )

    def _end_iteration(self) -> None:
        if not torch.compiler.is_dynamo_compiling():
            executor = stepper_of(self._optimizer).last
            # `step()` reported only the parameters that backward had not updated.
            if isinstance(executor, Executor):
                executor.last = [*self._reports, *executor.last]
        used = self._used
        self._forget()
        for number, options in used.items():
            now = _options_of(self._optimizer, number)
            for name in (name for name in options if name in now and now[name] != options[name]):
                raise RuntimeError(
                    f"{name} of group {number} was changed after backward, which had already stepped with "
                    "the old value. With step_in_backward, set options before backward"
                )

    def _forget(self) -> None:
        self._used, self._reports = {}, []
        self._taken.clear()
        self._step = stepper_of(self._optimizer).unfinished = None
        self._waiting, self._waiting_bytes = {}, 0
