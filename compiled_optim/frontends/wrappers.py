"""The objects that training frameworks put around an optimizer."""

import sys
from typing import Any

from compiled_optim._torch.sharding import instances_of

# By name: other wrappers, such as Lookahead, also have `optimizer`, and a step of their own to compile.
_WRAPPERS = {"AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"}


def inside(optimizer: Any) -> Any:
    """The optimizer that a framework's wrapper steps, or None if this is no such wrapper."""
    return optimizer.optimizer if any(cls.__name__ in _WRAPPERS for cls in type(optimizer).__mro__) else None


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
    """With a scaler, Accelerate keeps the `step` that it first saw. It looks again when unpickled."""
    module = sys.modules.get("accelerate.optimizer")
    if module is not None and sys.modules["accelerate.state"].is_initialized():
        for wrapper in instances_of(module.AcceleratedOptimizer):
            if vars(wrapper).get("optimizer") is optimizer:
                wrapper.__setstate__({})
