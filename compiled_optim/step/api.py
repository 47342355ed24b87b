"""`compile_step` and `explain`."""

import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from compiled_optim.step import entry, foreign
from compiled_optim.step.dispatch import Dispatcher
from compiled_optim.step.report import Report
from compiled_optim.step.stepper import Stepper
from compiled_optim.step.stock import stock_class
from compiled_optim.targets.target import is_disabled

OptimizerT = TypeVar("OptimizerT", bound=torch.optim.Optimizer)
_DISPATCHER = "_compiled_optim_dispatcher"


def compile_step(
    optimizer: OptimizerT, target: str = "auto", *, strict: bool = False, compiler_config: Any = None
) -> OptimizerT:
    """Make `optimizer.step` run compiled, in place, and return the optimizer.

    Args:
        target: "auto" picks by device. "cpu", "inductor", "ascend" and "eager" are used whatever the device.
        strict: raise, before anything is written, where the step would otherwise warn and run eagerly.
        compiler_config: a `torchair.CompilerConfig` for the `ascend` target.
    """
    _require_optimizer(optimizer)
    dispatcher = Dispatcher(target, strict, compiler_config)
    current = _own_step(optimizer)
    if _follows_its_rule(optimizer, current):
        setattr(optimizer, entry.STEPPER, Stepper(optimizer, dispatcher))
        step = None if type(optimizer).step is entry.step else entry.step
    else:
        step = None if target == "eager" else foreign.make_step(current, dispatcher)
        if step is None and hasattr(optimizer.step, "uncompiled"):
            step = current
    if step is not None and not is_disabled():
        optimizer.step = types.MethodType(step, optimizer)  # type: ignore[method-assign]
    setattr(optimizer, _DISPATCHER, dispatcher)
    return optimizer


def explain(optimizer: torch.optim.Optimizer) -> Report:
    """How the last step ran: its buckets, their targets and passes, compilations, and any fallbacks."""
    _require_optimizer(optimizer)
    stepper = getattr(optimizer, entry.STEPPER, None)
    dispatcher = getattr(optimizer, _DISPATCHER, stepper and stepper.dispatcher)
    return dispatcher.report() if dispatcher else Report("eager", disabled=is_disabled())


def _require_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"Expected a torch.optim.Optimizer, but got {type(optimizer).__name__}")


def _own_step(optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    """What `optimizer.step` does now, as a function of the optimizer, less a scheduler's wrapper or ours."""
    step: Any = optimizer.step
    if _is_torchs(step) and not inspect.ismethod(step):
        return step.__wrapped__
    if getattr(step, "__self__", None) is optimizer:
        return getattr(step, "uncompiled", step.__func__)
    return lambda _, *args, **kwargs: step(*args, **kwargs)


def _follows_its_rule(optimizer: torch.optim.Optimizer, step: Callable[..., Any]) -> bool:
    """False if a subclass or a wrapper changes what the step does; our rule must not replace that."""
    cls, own = stock_class(optimizer), type(optimizer)
    if cls is None:
        return False
    if own.step is entry.step:
        return True  # A wrapper on the instance still ends up there.
    # Dynamo wraps each stock class's _init_group separately.
    own_init, stock_init = (inspect.unwrap(c._init_group) for c in (own, cls))  # type: ignore[attr-defined]
    bare = inspect.unwrap(step, stop=lambda function: not _is_torchs(function))
    return bare in (entry.step, inspect.unwrap(cls.step)) and own_init is stock_init


def _is_torchs(function: object) -> bool:
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.optim.")
