"""The objects that training frameworks put around an optimizer."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

from compiled_optim._torch.sharding import instances_of
from compiled_optim.frontends.owners import is_a

# Matched by name, since other wrappers, such as Lookahead, also have `optimizer`, but need their step
# compiled.
_WRAPPERS = _ACCELERATE, _LIGHTNING, _FABRIC = (
    "AcceleratedOptimizer",
    "LightningOptimizer",
    "_FabricOptimizer",
)


def inside(optimizer: Any) -> Any:
    """The optimizer that a framework's wrapper steps, or None if this is no such wrapper."""
    return optimizer.optimizer if _kind_of(optimizer) else None


def stepped_by(optimizer: Any) -> Any:
    """As `inside`, but also through DeepSpeed's optimizer, whose steps only its engine may take."""
    inner = inside(optimizer)
    return inner.optimizer if is_a(inner, "DeepSpeedOptimizer") else inner


def innermost(optimizer: Any) -> Any:
    """The optimizer inside all wrappers. A Trainer adds one on each run."""
    return optimizer if (inner := inside(optimizer)) is None else innermost(inner)


def _kind_of(optimizer: Any) -> str | None:
    return next((cls.__name__ for cls in type(optimizer).__mro__ if cls.__name__ in _WRAPPERS), None)


def scaler_of(wrapper: Any) -> Any:
    """The scaler with which the wrapper would step, or None."""
    if _kind_of(wrapper) == _ACCELERATE:
        return wrapper.scaler
    if _kind_of(wrapper) is None or wrapper._strategy is None:
        return None
    plugin = "precision" if _kind_of(wrapper) == _FABRIC else "precision_plugin"
    return getattr(getattr(wrapper._strategy, plugin), "scaler", None)


def accumulation_of(wrapper: Any) -> Any:
    """Accelerate's `GradientState`, if that decides which batches update."""
    is_pacing = _kind_of(wrapper) == _ACCELERATE and wrapper.gradient_state.num_steps > 1
    return wrapper.gradient_state if is_pacing else None


def gradient_watcher(wrapper: Any) -> Callable[[], None] | None:
    """A function that calls Lightning's `on_before_optimizer_step`, or None if nothing overrides that."""
    if _kind_of(wrapper) != _LIGHTNING or wrapper._strategy is None:
        return None
    module = wrapper._strategy.lightning_module
    names = {each.on_before_optimizer_step.__qualname__ for each in (module, *module.trainer.callbacks)}
    if names <= {"ModelHooks.on_before_optimizer_step", "Callback.on_before_optimizer_step"}:
        return None
    return lambda: wrapper._strategy.precision_plugin._after_closure(module, wrapper.optimizer)


def announce_backward(wrapper: Any, loss: Any) -> None:
    """Tell DDP's reducer to expect a backward pass. Lightning runs it inside DDP's forward."""
    if _kind_of(wrapper) == _LIGHTNING and wrapper._strategy is not None:
        wrapper._strategy.pre_backward(loss)


def report_step(wrapper: Any, has_skipped: Callable[[], bool]) -> None:
    """Do the wrapper's bookkeeping for a step that was taken on the optimizer inside it."""
    if (kind := _kind_of(wrapper)) == _ACCELERATE:
        wrapper._is_overflow = wrapper.scaler is not None and has_skipped()
    elif kind == _LIGHTNING:  # These advance `global_step`.
        wrapper._on_before_step()
        wrapper._on_after_step()
    elif kind == _FABRIC:
        for callback in (each for each in wrapper._callbacks if hasattr(each, "on_after_optimizer_step")):
            callback.on_after_optimizer_step(strategy=wrapper._strategy, optimizer=wrapper.optimizer)


def taking_backward() -> contextlib.ExitStack:
    """A context in which Fabric's modules do not hook their outputs to insist on `fabric.backward`."""
    stack = contextlib.ExitStack()
    for name in ("lightning.fabric.wrappers", "lightning_fabric.wrappers"):
        if (module := sys.modules.get(name)) is not None:
            stack.enter_context(mock.patch.object(module, "apply_to_collection", _leave_alone))
    return stack


def _leave_alone(outputs: Any, **_: Any) -> Any:
    return outputs


def is_zero_redundancy(optimizer: Any) -> bool:
    module = sys.modules.get("torch.distributed.optim")
    return module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer)


def inside_zero_redundancy(optimizer: Any) -> Any:
    """The optimizer of this rank's parameters, or None if this is no ZeroRedundancyOptimizer."""
    if not is_zero_redundancy(optimizer):
        return None
    if optimizer._overlap_with_ddp:
        raise ValueError("With overlap_with_ddp=True the update runs in DDP's hook, not in a step to compile")
    return optimizer.optim


def notice_new_step(optimizer: Any) -> None:
    """Make Accelerate's wrapper look `step` up again, as unpickling does. With a scaler, it caches that."""
    module = sys.modules.get("accelerate.optimizer")
    if module is not None and sys.modules["accelerate.state"].is_initialized():
        for wrapper in instances_of(module.AcceleratedOptimizer):
            if vars(wrapper).get("optimizer") is optimizer:
                wrapper.__setstate__({})
