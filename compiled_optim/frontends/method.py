"""The `step` method of our classes, and of stock optimizers once they are compiled.

Dynamo never compiles its frame. `torch.compile(optimizer.step)` therefore takes the ordinary step, with
Dynamo paused. So does a caller that is being traced, between two graphs or after its only one. Dynamo
traces the step, tensor by tensor, only where a graph has to hold it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from compiled_optim._torch.after_graph import call_last, ends_the_trace, may_break_graph
from compiled_optim._torch.dynamo import backend_of, run_in_python, set_callback, untraced
from compiled_optim._torch.optimizer import (
    check_capture,
    has_hooks,
    has_hooks_or_profiler,
    has_pre_hooks,
    mark_stepped,
    prevent_scheduler_wrapping,
    set_grad_mode,
)
from compiled_optim.frontends.dynamo import traced
from compiled_optim.frontends.dynamo.caller import executor_for
from compiled_optim.frontends.peers import begin_with_peers
from compiled_optim.state.spec import spec_of
from compiled_optim.state.stock import stock_class
from compiled_optim.step.begin import Step
from compiled_optim.step.execute import Executor
from compiled_optim.step.scaling import GradScaling
from compiled_optim.step.stepper import stepper_of

Closure = Callable[[], Any] | None
# A step that a scaler has begun, with its scaling.
_Scaled = tuple[Step, GradScaling] | None
_has_accelerator = functools.cache(torch.accelerator.is_available)
_with_hooks = torch.optim.Optimizer.profile_hook_step
_traced_with_hooks = _with_hooks(traced.step)
_post_hooks = _with_hooks(lambda optimizer: None)


def step(self: torch.optim.Optimizer, closure: Closure = None) -> Any:
    """Update the parameters that have a gradient, and return what `closure` returns."""
    if not is_dynamo_compiling():
        return _with_dynamo_paused(_step, self, closure)
    if traced.calls_our_kernels(self):
        if may_break_graph():
            return _between_graphs(_step, self, closure)
        # The closure is traced, and hooks must run on both sides of it.
        if ends_the_trace() and (closure is None or not has_hooks(self)):
            with torch.enable_grad():
                loss = None if closure is None else closure()
            _after_the_graph(_step, self, None)
            return loss
    if traced.can_trace(self, scaled=False):
        return _traced_with_hooks(self, closure)
    return _outside_dynamo(_step, self, closure)


def step_with_scaler(self: torch.optim.Optimizer, closure: Closure = None, grad_scaler: Any = None) -> Any:
    """As `step`. With a `grad_scaler`, gradients are unscaled, once, and an overflow skips the step."""
    if grad_scaler is None or not grad_scaler.is_enabled():
        return step(self, closure)
    with torch.enable_grad():
        loss = None if closure is None else closure()
    grad_scaler.step(self)
    return loss


def scaled_step(optimizer: torch.optim.Optimizer, scaler: Any) -> None:
    """`scaler.step(optimizer)` for our scaler, with the unscaling inside the kernel."""
    if not is_dynamo_compiling():
        return _with_dynamo_paused(_scaled_step, optimizer, scaler)
    if traced.calls_our_kernels(optimizer):
        if may_break_graph():
            return _between_graphs(_scaled_step, optimizer, scaler)
        if ends_the_trace():
            return _after_the_graph(_scaled_step, optimizer, scaler)
    if not traced.can_trace(optimizer, scaled=True):
        return _outside_dynamo(_scaled_step, optimizer, scaler)
    scaler._end_step(optimizer, traced.update(optimizer, *scaler._begin_step(optimizer)))
    return _post_hooks(optimizer)


def _with_dynamo_paused(function: Callable[..., Any], optimizer: Any, argument: Any) -> Any:
    callback = set_callback(None)
    try:
        stepper = stepper_of(optimizer)
        if not callback:  # It is False where Dynamo compiles nothing new, as past its recompile limit.
            return function(optimizer, argument, stepper.executor(optimizer))
        executor = executor_for(stepper, backend_of(callback))
        caller: Any = executor.fallback
        caller.callback = callback
        result = function(optimizer, argument, executor)
        caller.finish()
        return result
    finally:
        set_callback(callback)


@untraced("the step runs between graphs, which spares Dynamo from tracing each tensor")
def _between_graphs(function: Callable[..., Any], optimizer: Any, argument: Any) -> Any:
    return _with_dynamo_paused(function, optimizer, argument)


@untraced("this step reads a value back or counts in Python, so it runs between graphs")
def _outside_dynamo(function: Callable[..., Any], optimizer: Any, argument: Any) -> Any:
    return _with_dynamo_paused(function, optimizer, argument)


def _after_the_graph(function: Callable[..., Any], optimizer: Any, argument: Any) -> None:
    call_last(_as_traced, function, optimizer, argument, traced.new_trace(optimizer), torch.is_grad_enabled())


def _as_traced(
    function: Callable[..., Any], optimizer: Any, argument: Any, trace: int, grad_mode: bool
) -> None:
    """Step with the backend and grad mode that the trace saw. The compiled function has left both by now."""
    callback = set_callback(None)
    try:
        with torch.set_grad_enabled(grad_mode):
            function(optimizer, argument, traced.executor_of(trace))
    finally:
        set_callback(callback)


for _function in (step, step_with_scaler, scaled_step, _with_dynamo_paused, _as_traced, is_dynamo_compiling):
    run_in_python(_function)
for _method in (step, step_with_scaler):
    # torch and its schedulers would otherwise wrap it in frames that Dynamo cannot trace whole.
    _method.hooked = True  # type: ignore[attr-defined]
    prevent_scheduler_wrapping(_method)


def _step(optimizer: Any, closure: Closure, executor: Executor, scaled: _Scaled = None) -> Any:
    mark_stepped(optimizer)
    # torch's wrapper costs as much as a small step, and serves only hooks and the profiler.
    if not has_hooks_or_profiler(optimizer):
        return _update(executor, scaled, optimizer, closure)
    run = _with_hooks(functools.partial(_update, executor, scaled))
    return run(optimizer) if closure is None else run(optimizer, closure)


def _scaled_step(optimizer: Any, scaler: Any, executor: Executor) -> None:
    """A step under our scaler. Unless the optimizer is capturable, an overflow is read back to skip it."""
    begun = begin_with_peers(optimizer, scaled=True)
    scaling = begun.scaling(executor, *scaler._begin_step(optimizer))
    assert scaling.skip is not None
    if begun.is_capturable():
        _step(optimizer, None, executor, (begun, scaling))
    elif not scaling.skip.item():
        _step(optimizer, None, executor, (begun, GradScaling(scaling.grad_factor)))
    scaler._end_step(optimizer, scaling.skip)


def _update(executor: Executor, scaled: _Scaled, optimizer: Any, closure: Closure = None) -> Any:
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    if _has_accelerator() and "capturable" in optimizer.defaults and stock_class(optimizer):
        check_capture(optimizer)
    begun, scaling = scaled or (begin_with_peers(optimizer), None)
    grad_mode = torch.is_grad_enabled()
    try:
        set_grad_mode(False)
        if not _apply_torch_scaler(optimizer):
            return loss
        if scaling is None:
            scaling = begun.scaling(executor)
            if scaling.skip is not None and not begun.is_capturable():
                if scaling.skip.item():
                    return loss
                scaling = GradScaling(scaling.grad_factor)
        begun.take(scaling, executor)
    finally:
        set_grad_mode(grad_mode)
    return loss


def _apply_torch_scaler(optimizer: Any) -> bool:
    """Unscale for torch's scaler, which leaves that to a `fused=True` optimizer. False after an overflow."""
    found_inf, scale = getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None)
    if found_inf is not None and bool(found_inf):
        return False
    if scale is not None:
        for grad in spec_of(optimizer).grads(optimizer.param_groups):
            grad.div_(scale.to(grad.device).reshape(()))
    return True


def is_ours(function: object) -> bool:
    return function is step or function is step_with_scaler


def has_our_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `step` is ours. Not behind a wrapper, a proxy or a subclass, which may read the gradients."""
    try:  # Under Dynamo, `hasattr` denies that a method has this attribute.
        # Dynamo in torch 2.7 cannot see the function behind a method, so the class is asked too.
        return is_ours(optimizer.step.__func__) or (  # type: ignore[attr-defined]
            "step" not in optimizer.__dict__ and is_ours(type(optimizer).step)
        )
    except AttributeError:
        return False


def can_fold_scaling(optimizer: torch.optim.Optimizer) -> bool:
    """Whether nothing but our step will see the gradients while they are still scaled."""
    return has_our_step(optimizer) and not has_pre_hooks(optimizer)


def require_scaler(scaler: Any) -> Any:
    """Our scaler if it is enabled, else None."""
    if scaler is not None and not hasattr(scaler, "_begin_step"):
        raise TypeError(f"Expected a compiled_optim.GradScaler, but got {torch.typename(scaler)}")
    return scaler if scaler is not None and scaler.is_enabled() else None
