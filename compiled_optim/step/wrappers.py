"""The objects that training frameworks put around an optimizer."""

from typing import Any

# By name: other wrappers, such as Lookahead, also have `optimizer`, and a step of their own to compile.
_WRAPPERS = {"AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"}


def inside(optimizer: Any) -> Any:
    """The optimizer that a framework's wrapper steps, or None if this is no such wrapper."""
    return optimizer.optimizer if any(cls.__name__ in _WRAPPERS for cls in type(optimizer).__mro__) else None


def notice_new_step(wrapper: Any) -> None:
    """With a scaler, Accelerate keeps the `step` that it first saw. It looks again when unpickled."""
    if "_optimizer_original_step_method" in vars(wrapper):
        wrapper.__setstate__({})
