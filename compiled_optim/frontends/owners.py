"""Finds the framework's object that has handed an optimizer only a part or a copy of the model."""

import inspect
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from compiled_optim._torch.sharding import instances_of

# For each module that defines such an object: its class, and the attribute that holds the optimizer.
_OWNERS = {
    "torch.distributed.optim.zero_redundancy_optimizer": ("ZeroRedundancyOptimizer", "optim"),
    "deepspeed.runtime.base_optimizer": ("DeepSpeedOptimizer", "optimizer"),
    "megatron.core.optimizer.optimizer": ("MegatronOptimizer", "optimizer"),
}
_PACKAGES = ("torch.distributed.optim.", "deepspeed.runtime.", "megatron.core.optimizer.")
_known: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()
# A search walks the whole heap, so each optimizer gets one.
_searched: weakref.WeakSet[Any] = weakref.WeakSet()


def owner_of(optimizer: Any, searches: bool = False) -> Any:
    """The framework object that owns the optimizer, or None.

    It is looked for on the call stack, and remembered. With `searches`, the heap is searched too.
    """
    if (reference := _known.get(optimizer)) is not None and (owner := reference()) is not None:
        return owner
    attributes = {
        cls: attribute
        for module, (name, attribute) in _OWNERS.items()
        if (cls := getattr(sys.modules.get(module), name, None)) is not None
    }
    if not attributes:
        return None
    if searches := searches and optimizer not in _searched:
        _searched.add(optimizer)
    for found in [
        *(names.get("self") for names in _callers()),
        *(instances_of(*attributes) if searches else ()),
    ]:
        if any(
            isinstance(found, cls) and _steps(vars(found).get(key), optimizer)
            for cls, key in attributes.items()
        ):
            _known[optimizer] = weakref.ref(found)
            return found
    return None


def _steps(held: Any, optimizer: Any) -> bool:
    return held is optimizer or any(part is optimizer for part in _parts(held))


def _parts(held: Any) -> list[Any]:
    """The optimizers among which Megatron's `HybridDeviceOptimizer` shares its weights out."""
    return held.sub_optimizers if is_a(held, "HybridDeviceOptimizer") else []


def groups_to_come(optimizer: Any) -> list[Any]:
    """All groups, if DeepSpeed's ZeRO is stepping them one at a time with the others hidden or emptied."""
    if "deepspeed" not in sys.modules or not is_a(owner_of(optimizer), "ZeROOptimizer"):
        return []
    hidden = (names["original_param_groups"] for names in _callers() if "original_param_groups" in names)
    return next(hidden, optimizer.param_groups)


def _callers() -> Iterator[dict[str, Any]]:
    """The local names of the frameworks' functions on the stack."""
    frame = inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_PACKAGES):
            yield frame.f_locals
        frame = frame.f_back


def is_a(owner: Any, *names: str) -> bool:
    return any(cls.__name__ in names for cls in type(owner).__mro__)


def name_of(owner: Any) -> str:
    return f"{'DeepSpeed' if is_a(owner, 'DeepSpeedOptimizer') else 'Megatron'}'s {type(owner).__name__}"


def cuts_tensors(owner: Any, param: Any) -> bool:
    """Whether the owner gives the optimizer a flat or partial tensor in place of this whole weight."""
    if is_a(owner, "DeepSpeedOptimizer"):
        return not is_a(owner, "FP16_UnfusedOptimizer")
    if is_a(owner, "DistributedOptimizer"):
        return True
    if is_a(owner, "MegatronOptimizer") and getattr(param, "tensor_model_parallel", False):
        return sys.modules["megatron.core.parallel_state"].get_tensor_model_parallel_world_size() > 1
    return False


def hides_gradients(owner: Any) -> bool:
    """Whether a norm over the optimizer's gradients, in any one process group, would not be the model's.

    ZeRO steps one group at a time. Megatron repeats some parameters over its ranks, and has other optimizers
    for experts and for offloaded weights.
    """
    if is_a(owner, "DeepSpeedOptimizer"):
        return not is_a(owner, "FP16_UnfusedOptimizer") or getattr(owner, "mpu", None) is not None
    if is_a(owner, "MegatronOptimizer"):
        group = owner.get_grad_stats_parallel_group()
        is_cut = is_a(owner, "DistributedOptimizer") or len(_parts(owner.optimizer)) > 1
        return is_cut or group is None or group.size() > 1
    return False


def steps_copies(owner: Any) -> bool:
    """Whether the model reads other tensors than those that the optimizer writes."""
    return is_a(owner, "DeepSpeedOptimizer", "MixedPrecisionOptimizer")
