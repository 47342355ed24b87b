"""`optimizer_to`."""

import copy
import dataclasses
from typing import Any, TypeVar

import torch

from compiled_optim._torch.tracing import tree_map
from compiled_optim.optim.base import WithOurStep
from compiled_optim.state.spec import OptimizerSpec, spec_of

OptimizerT = TypeVar("OptimizerT", bound=torch.optim.Optimizer)


def optimizer_to(optimizer: OptimizerT, device: torch.device | str | int) -> OptimizerT:
    """Move any optimizer's state to `device`, in place, and return it. The parameters are not moved.

    `step` stays on the CPU unless its group is capturable or fused. Frozen dataclasses stay as they are.

    Example:
        >>> co.optimizer_to(optimizer, "cpu")
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"Expected a torch.optim.Optimizer, but got {type(optimizer).__name__}")
    target = torch.device(device)
    always = getattr(optimizer, "capturable", False)
    on_device = [g for g in optimizer.param_groups if always or g.get("capturable") or g.get("fused")]
    counts_move = {id(param) for group in on_device for param in group["params"]}

    # Nothing is assigned until every copy has succeeded.
    changes: list[tuple[Any, dict[Any, Any]]] = []
    for key, state in optimizer.state.items():
        if isinstance(state, dict):
            count_device = target if id(key) in counts_move else torch.device("cpu")
            changes.append(
                (state, {k: _moved(v, count_device if k == "step" else target) for k, v in state.items()})
            )
        else:
            changes.append((optimizer.state, {key: _moved(state, target)}))
    spec = spec_of(optimizer) if isinstance(optimizer, WithOurStep) else OptimizerSpec
    for group in on_device:
        numbers = "lr", "betas", *spec.group_counts
        changes.append((group, {k: _moved(v, target) for k, v in group.items() if k in numbers}))
    for mapping, values in changes:
        mapping.update(values)
    return optimizer


def _moved(value: Any, device: torch.device) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device)
        settings = getattr(type(leaf), "__dataclass_params__", None)
        if settings is None or settings.frozen:
            return leaf
        result = copy.copy(leaf)
        for field in dataclasses.fields(leaf):
            setattr(result, field.name, _moved(getattr(leaf, field.name), device))
        return result

    return tree_map(move, value)
