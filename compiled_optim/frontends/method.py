"""The `step` method of our classes, and of stock optimizers once they are compiled."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._autograd import _profiler_enabled
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from compiled_optim.step.caller_compile import run_in_python
from compiled_optim.step.emit import STEPPER, can_trace, traced_step
from compiled_optim.step.execute import Executor
from compiled_optim.step.stepper import Stepper


def step(self: torch.optim.Optimizer, closure: Callable[[], Any] | None = None) -> Any:
    """Update the parameters that have a gradient, and return what `closure` returns."""
    if is_dynamo_compiling():
        if can_trace(self):
            _mark_called(self)
            return _traced_with_hooks(self, closure)
        return _outside_dynamo(self, closure)
    callback = set_eval_frame(None)
    try:
        compile_ = stepper_of(self).caller_compile
        compile_.callback = callback
        self._opt_called = True  # type: ignore[attr-defined]
        # torch's wrapper costs as much as a small step, and serves only hooks and the profiler.
        is_watched = has_step_hooks(self, "pre") or has_step_hooks(self, "post") or _profiler_enabled()
        run = _with_hooks if is_watched else _step
        loss = run(self) if closure is None else run(self, closure)
        compile_.finish()
        return loss
    finally:
        set_eval_frame(callback)


def step_with_scaler(
    self: torch.optim.Optimizer, closure: Callable[[], Any] | None = None, grad_scaler: Any = None
) -> Any:
    """As `step`. With a `grad_scaler`, gradients are unscaled, once, and an overflow skips the step."""
    if grad_scaler is None or not grad_scaler.is_enabled():
        return step(self, closure)
    with torch.enable_grad():
        loss = closure and closure()
    grad_scaler.step(self)
    return loss


for _entry in (step, step_with_scaler):
    # torch and its schedulers would otherwise wrap it in frames that Dynamo cannot trace whole.
    _entry.hooked = _entry._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    run_in_python(_entry)
run_in_python(is_dynamo_compiling)


def is_ours(function: object) -> bool:
    return function is step or function is step_with_scaler


def stepper_of(optimizer: torch.optim.Optimizer) -> Stepper:
    stepper = getattr(optimizer, STEPPER, None)
    if stepper is None:
        stepper = Stepper(Executor("eager", strict=False))
        setattr(optimizer, STEPPER, stepper)
    return stepper


def has_our_step(optimizer: torch.optim.Optimizer) -> bool:
    """False behind a wrapper, a proxy or a subclass, any of which may look at the gradients."""
    return is_ours(getattr(optimizer.step, "__func__", None))


def has_step_hooks(optimizer: torch.optim.Optimizer, when: str) -> bool:
    if when == "pre":
        return bool(_global_optimizer_pre_hooks or optimizer._optimizer_step_pre_hooks)
    return bool(_global_optimizer_post_hooks or optimizer._optimizer_step_post_hooks)


def can_fold_scaling(optimizer: torch.optim.Optimizer) -> bool:
    """Whether nothing but our step will see the gradients while they are still scaled."""
    return has_our_step(optimizer) and not has_step_hooks(optimizer, "pre")


def require_scaler(scaler: Any) -> Any:
    """Our scaler if it is enabled, else None."""
    if scaler is not None and not hasattr(scaler, "_begin_step"):
        raise TypeError(f"Expected a compiled_optim.GradScaler, but got {torch.typename(scaler)}")
    return scaler if scaler is not None and scaler.is_enabled() else None


def _step(optimizer: torch.optim.Optimizer, closure: Callable[[], Any] | None = None) -> Any:
    return stepper_of(optimizer).step(optimizer, closure)


_with_hooks = torch.optim.Optimizer.profile_hook_step(_step)
_traced_with_hooks = torch.optim.Optimizer.profile_hook_step(traced_step)


@torch.compiler.disable(reason="differentiable steps, sparse gradients and fused loss scaling run eagerly")
def _outside_dynamo(optimizer: torch.optim.Optimizer, closure: Callable[[], Any] | None) -> Any:
    return step(optimizer, closure)


@torch.compiler.assume_constant_result
def _mark_called(optimizer: torch.optim.Optimizer) -> None:
    """Runs while tracing: Dynamo drops attribute writes on an optimizer, and schedulers look for this one."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
