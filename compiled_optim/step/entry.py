"""The `step` method of our classes, and of stock optimizers once they are compiled."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.compiler import is_dynamo_compiling

from compiled_optim.step.caller_compile import run_in_python
from compiled_optim.step.dispatch import Dispatcher
from compiled_optim.step.stepper import Stepper
from compiled_optim.step.traced import can_trace, traced_step

STEPPER = "_compiled_optim_stepper"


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
        loss = _with_hooks(self) if closure is None else _with_hooks(self, closure)
        compile_.finish()
        return loss
    finally:
        set_eval_frame(callback)


# torch and its schedulers would otherwise wrap `step` in frames that Dynamo cannot trace whole.
step.hooked = True  # type: ignore[attr-defined]
step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
run_in_python(step)
run_in_python(is_dynamo_compiling)


def stepper_of(optimizer: torch.optim.Optimizer) -> Stepper:
    stepper = getattr(optimizer, STEPPER, None)
    if stepper is None:
        stepper = Stepper(optimizer, Dispatcher("eager", strict=False))
        setattr(optimizer, STEPPER, stepper)
    return stepper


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
