"""An optimizer's private hooks, and the private attributes that torch and its schedulers read."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._autograd import _profiler_enabled
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_NO_RANGE = contextlib.nullcontext()
# `torch.no_grad` calls this through six Python calls, which is noticeable in a small step.
set_grad_mode = torch._C._set_grad_enabled


def has_pre_hooks(optimizer: Any) -> bool:
    return bool(_global_optimizer_pre_hooks or optimizer._optimizer_step_pre_hooks)


def has_hooks(optimizer: Any) -> bool:
    return has_pre_hooks(optimizer) or bool(
        _global_optimizer_post_hooks or optimizer._optimizer_step_post_hooks
    )


def has_hooks_or_profiler(optimizer: Any) -> bool:
    """Whether a hook or the profiler needs `Optimizer.profile_hook_step` around the step."""
    return has_hooks(optimizer) or _profiler_enabled()


def mark_stepped(optimizer: Any) -> None:
    """Tell schedulers that `step` has been called."""
    optimizer._opt_called = True


def prevent_scheduler_wrapping(step: Callable[..., Any]) -> None:
    """Keep schedulers from wrapping `step`, which must then call `mark_stepped` itself."""
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]


def check_capture(optimizer: Any) -> None:
    """Raise if a device graph is being recorded and the optimizer is not capturable."""
    check = getattr(optimizer, "_accelerator_graph_capture_health_check", None)
    (check or optimizer._cuda_graph_capture_health_check)()


def state_initialiser(cls: Any) -> Callable[..., Any]:
    """The `_init_group` method of a torch.optim class, without the wrapper that Dynamo adds."""
    return inspect.unwrap(cls._init_group)


def fused_adamw(tensors: Sequence[list[Any]], steps: list[Any], **hyperparameters: float) -> None:
    """torch's fused AdamW on the weights, gradients and both moments. `steps` already count this step."""
    torch._fused_adamw_(*tensors, [], steps, amsgrad=False, maximize=False, **hyperparameters)  # type: ignore[call-overload]


def named_range(name: str) -> Any:
    """A context that shows in `torch.profiler`, and costs next to nothing without it."""
    return torch.profiler.record_function(f"compiled_optim::{name}") if _profiler_enabled() else _NO_RANGE


def backward_pass_id() -> int:
    """A unique id of the backward pass that is running."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, have `callback` run at its end."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
