"""The tensors that a recorded step holds, kept in line with what the optimizer has now."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim.ir import layout
from compiled_optim.rules.rule import Group
from compiled_optim.state.init import adopt, init_or_convert_state
from compiled_optim.state.spec import OptimizerSpec, StateSpec, spec_of
from compiled_optim.state.validate import describe, why_no_step
from compiled_optim.step.selection import GroupSlice, select


class HeldParameter(NamedTuple):
    param: Tensor
    # Aliases, which keep the recorded memory alive whatever the user replaces.
    weight: Tensor
    grad: Tensor | None
    state: dict[str, Tensor]


class HeldGroup(NamedTuple):
    params: list[HeldParameter]
    state_specs: dict[torch.dtype, StateSpec]
    # FusedAdam's `step`, by its key.
    counts: dict[str, Tensor]


class HeldTensors:
    @torch.no_grad()
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.groups = [self._hold(spec_of(optimizer), group) for group in optimizer.param_groups]
        devices = {held.param.device for held in self.updated}
        if len(devices) != 1:
            raise ValueError(f"capture needs gradients on exactly one device, but they are on {len(devices)}")
        (self.device,) = devices

    @property
    def updated(self) -> Iterator[HeldParameter]:
        return (held for group in self.groups for held in group.params if held.grad is not None)

    def slices(self, scalars: list[dict[str, Tensor]]) -> list[GroupSlice]:
        """The step over the held tensors, with these hyperparameters for each group."""
        held = [own for group in self.groups for own in group.params]
        by_group = dict(zip(map(id, self._optimizer.param_groups), scalars, strict=True))
        state = {own.weight: own.state for own in held}
        return [
            dataclasses.replace(
                part,
                scalars=by_group[id(part.group)],
                params=[held[index].weight for index in part.indices],
                grads=[held[index].grad for index in part.indices],
                state=state,
                optimizer=None,
            )
            for part in select(self._optimizer, spec_of(self._optimizer))
        ]

    def _hold(self, spec: OptimizerSpec, group: Group) -> HeldGroup:
        state_specs = {
            dtype: spec.state_spec(group, dtype) for dtype in {param.dtype for param in group["params"]}
        }
        params = [self._admit(spec, state_specs[param.dtype], group, param) for param in group["params"]]
        return HeldGroup(params, state_specs, {key: group[key] for key in spec.counter.group_keys})

    def _admit(
        self, spec: OptimizerSpec, state_spec: StateSpec, group: Group, param: Tensor
    ) -> HeldParameter:
        grad, options, state = spec.grad(param), spec.options(group), self._optimizer.state.get(param, {})
        if grad is None:
            if param.requires_grad:
                where = describe(self._optimizer.param_groups, param)
                raise RuntimeError(
                    f"{where} has no gradient, so no replay would update it; run backward first"
                )
            return HeldParameter(param, param.detach(), None, {})
        if problem := why_no_step(state_spec, options, param, grad, state) or layout.why_unreachable(
            (param, grad)
        ):
            raise RuntimeError(f"{describe(self._optimizer.param_groups, param)}: {problem}")
        state = init_or_convert_state(state_spec, options, param, state)
        kept = {key: value.to(param.device) for key, value in state.items() if key in state_spec.keys}
        return HeldParameter(param, param.detach(), grad.detach(), kept)

    def check(self) -> None:
        """Refuse whatever the recorded graph would ignore."""
        groups, spec = self._optimizer.param_groups, spec_of(self._optimizer)
        if len(groups) != len(self.groups):
            raise _changed(f"there are now {len(groups)} groups, not {len(self.groups)}")
        for index, (group, held) in enumerate(zip(groups, self.groups, strict=True)):
            if len(group["params"]) != len(held.params):
                raise _changed(
                    f"group {index} now has {len(group['params'])} parameters, not {len(held.params)}"
                )
            for dtype, state_spec in held.state_specs.items():
                if (now := spec.state_spec(group, dtype)) != state_spec:
                    new, old = (
                        (now.rule, state_spec.rule)
                        if now.rule != state_spec.rule
                        else (now.storage, state_spec.storage)
                    )
                    raise _changed(f"the options of group {index} now give {new!r}, not {old!r}")
            for param, own in zip(group["params"], held.params, strict=True):
                if problem := self._why_changed(spec, held.state_specs[own.weight.dtype], group, param, own):
                    raise _changed(f"{describe(groups, param)}: {problem}")

    def _why_changed(
        self, spec: OptimizerSpec, state_spec: StateSpec, group: Group, param: Tensor, held: HeldParameter
    ) -> str | None:
        grad = spec.grad(param)
        if (grad is None) != (held.grad is None):
            return "its gradient has vanished" if grad is None else "a gradient has appeared"
        if grad is None:
            return None
        if param is not held.param or not _same_memory(param, held.weight):
            return "it has been replaced or has moved"
        if grad.layout == torch.strided and grad.shape == param.shape and self._is_adopted(held):
            return None
        return why_no_step(state_spec, spec.options(group), param, grad, self._optimizer.state.get(param, {}))

    def _is_adopted(self, held: HeldParameter) -> bool:
        state = self._optimizer.state.get(held.param, {})
        return all(state.get(key) is tensor for key, tensor in held.state.items())

    @torch.no_grad()
    def adopt_state(self) -> None:
        """`state` stays the truth: tensors that were replaced are copied into the captured ones."""
        spec = spec_of(self._optimizer)
        for group, held in zip(self._optimizer.param_groups, self.groups, strict=True):
            _copy_into(held.counts, group)
            group.update(held.counts)
            for own in (own for own in held.params if not self._is_adopted(own)):
                found = self._optimizer.state.get(own.param, {})
                state = init_or_convert_state(
                    held.state_specs[own.weight.dtype], spec.options(group), own.param, found
                )
                _copy_into(own.state, state)
                adopt(self._optimizer.state, own.param, {**state, **own.state})

    def adopt_gradients(self) -> None:
        spec = spec_of(self._optimizer)
        for held in self.updated:
            if not _same_memory(grad := spec.grad(held.param), held.grad):
                held.grad.copy_(grad)  # type: ignore[union-attr, arg-type]


def _copy_into(held: dict[str, Tensor], current: dict[str, Any]) -> None:
    for key, tensor in held.items():
        if current.get(key) is not tensor:
            tensor.copy_(torch.as_tensor(current.get(key, 0)).reshape(tensor.shape))


def _same_memory(tensor: Any, other: Any) -> bool:
    layouts = [(t.data_ptr(), t.shape, t.stride(), t.dtype, t.device) for t in (tensor, other)]
    return layouts[0] == layouts[1]


def _changed(what: str) -> RuntimeError:
    return RuntimeError(f"The captured step no longer fits: {what}. Release it and capture again.")
