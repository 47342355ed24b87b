"""`compile_step` and `explain`."""

import inspect
import types
from typing import Any, TypeVar

import torch

from compiled_optim.step import entry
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
    if _follows_its_rule(optimizer):
        setattr(optimizer, entry.STEPPER, Stepper(optimizer, dispatcher))
        if inspect.unwrap(type(optimizer).step) is not entry.step and not is_disabled():
            optimizer.step = types.MethodType(entry.step, optimizer)  # type: ignore[method-assign]
    else:
        dispatcher.fall_back(f"{type(optimizer).__name__} has a step of its own")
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


def _follows_its_rule(optimizer: torch.optim.Optimizer) -> bool:
    """False if a subclass or a wrapper changes what the step does; our rule must not replace that."""
    cls = stock_class(optimizer)
    if cls is None:
        return False
    own = type(optimizer)
    if own.step is entry.step:
        return True  # A wrapper on the instance still ends up here.
    # Only torch's own wrappers may be dropped: its hook runner and a scheduler's call counter.
    step = inspect.unwrap(getattr(optimizer.step, "__func__", optimizer.step), stop=_is_not_torchs)
    # Dynamo wraps each stock class's _init_group separately.
    own_init, stock_init = (inspect.unwrap(c._init_group) for c in (own, cls))  # type: ignore[attr-defined]
    return step in (entry.step, inspect.unwrap(cls.step)) and own_init is stock_init


def _is_not_torchs(function: object) -> bool:
    return not getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.optim.")
