"""Refuses a step that a CUDA or NPU graph would replay wrongly. A replay repeats only the device's work."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from compiled_optim.state.init import same_entries
from compiled_optim.step.selection import GroupSlice
from compiled_optim.targets.base import Target

_USE_CAPTURABLE = "Build the optimizer with capturable=True"


def require_recordable(slices: list[GroupSlice], target_for: Callable[[torch.device], Target]) -> None:
    for part in slices:
        for param, grad, index in zip(part.params, part.grads, part.indices, strict=True):
            part.check(param, grad)
            if problem := _why_not(part, param, index, target_for(param.device)):
                raise RuntimeError(
                    f"A device graph cannot record the step of {part.describe(param)}: {problem}"
                )


def require_on_device(scalars: Iterable[Any]) -> None:
    """Refuse host scalars in an update that was found in a graph, since any of them may be a count."""
    if any(map(_is_host_tensor, scalars)):
        raise RuntimeError(
            "A device graph cannot record this step: it works out numbers on the host, which no replay would"
        )


def _why_not(part: GroupSlice, param: Tensor, index: int, target: Target) -> str | None:
    if param.is_cpu:
        return "it is on the host, so no replay would update it"
    if not target.can_be_recorded:
        return f"the {target.name} target's launches cannot be replayed. Use compiled_optim.capture"
    if part.spec.rule.group_keys and part.optimizer is not None:
        return "its rule has group_keys, which no replay would write to the group. Use compiled_optim.capture"
    state = part.usable_state(param, index)
    for key in part.spec.number_keys:
        if state[key].is_cpu:
            return f"its {key!r} is on the host, so no replay would advance it. {_USE_CAPTURABLE}"
    # Without an optimizer the scalars are a graph's inputs, and constants too arrive as tensors.
    if part.optimizer is not None and (problem := _why_frozen(part)):
        return problem
    if not same_entries(state, part.state.get(param, {})):
        return "each replay would make its state anew. Take a step before recording"
    return None


def _why_frozen(part: GroupSlice) -> str | None:
    if (count := part.steps_taken) is not None:
        if not isinstance(count, Tensor) or count.is_cpu:
            return f"its group's count is on the host, so no replay would advance it. {_USE_CAPTURABLE}"
        if not any(count is value for value in part.group.values()):
            return "it takes turns with other parameters, so no replay would advance its 'step'"
    for name, value in part.scalars.items():
        if _is_host_tensor(value):
            return f"{name} is a tensor on the host, so no replay would see it change. Move it to the device"
    return None


def _is_host_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu
