"""The tensors that a recorded step reads and writes, kept in sync with the optimizer's."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim.ir import layout
from compiled_optim.state.copying import clone_if_overwritten, same_memory
from compiled_optim.state.groups import params_of
from compiled_optim.state.init import adopt
from compiled_optim.state.shards import local
from compiled_optim.state.spec import StateSpec, spec_of
from compiled_optim.state.validate import describe
from compiled_optim.step.selection import GroupSlice


class Held(NamedTuple):
    param: Tensor
    spec: StateSpec
    # Aliases, which keep the recorded memory alive whatever the user replaces.
    weight: Tensor
    grad: Tensor
    state: dict[str, Tensor]


class HeldTensors:
    @torch.no_grad()
    def __init__(self, optimizer: torch.optim.Optimizer, slices: list[GroupSlice]) -> None:
        self._optimizer, spec, groups = optimizer, spec_of(optimizer), optimizer.param_groups
        for param in params_of(self._optimizer):
            if param.requires_grad and spec.grad(param) is None:
                where = describe(groups, param)
                raise RuntimeError(
                    f"{where} has no gradient, so no replay would update it; run backward first"
                )
        self._sizes = [len(group["params"]) for group in groups]
        addresses: set[int] = set()
        # By their position in the optimizer.
        self.params = {
            index: _hold(part, param, index, grad, addresses)
            for part in slices
            for index, param, grad in zip(part.indices, part.params, part.grads, strict=True)
        }
        devices = {held.param.device for held in self.params.values()}
        if len(devices) != 1:
            raise ValueError(f"capture needs gradients on exactly one device, but they are on {len(devices)}")
        (self.device,) = devices
        # Aliases of the state too, if a graph has its addresses.
        self._recorded: dict[int, dict[str, Tensor]] = {}

    def fix_state(self) -> None:
        """From now on, refuse state whose `data` has been replaced."""
        for index, held in self.params.items():
            self._recorded[index] = {key: local(tensor).detach() for key, tensor in held.state.items()}

    def release(self) -> None:
        self.params, self._recorded = {}, {}

    def in_place_of(self, part: GroupSlice) -> GroupSlice:
        """The same slice over the held tensors."""
        held = [self.params[index] for index in part.indices]
        weights, grads, state = (
            [h.weight for h in held],
            [h.grad for h in held],
            {h.weight: h.state for h in held},
        )
        return dataclasses.replace(part, params=weights, grads=grads, state=state, optimizer=None)

    def check(self, slices: list[GroupSlice]) -> None:
        """Refuse whatever the recorded graph would ignore."""
        groups = self._optimizer.param_groups
        if len(groups) != len(self._sizes):
            raise no_longer_fits(f"there are now {len(groups)} groups, not {len(self._sizes)}")
        for index, (group, size) in enumerate(zip(groups, self._sizes, strict=True)):
            if len(group["params"]) != size:
                raise no_longer_fits(f"group {index} now has {len(group['params'])} parameters, not {size}")
        for index in self.params.keys() ^ {index for part in slices for index in part.indices}:
            what = "its gradient has vanished" if index in self.params else "a gradient has appeared"
            raise no_longer_fits(f"{describe(groups, params_of(self._optimizer)[index])}: {what}")
        for part in slices:
            for index, param, grad in zip(part.indices, part.params, part.grads, strict=True):
                held = self.params[index]
                if param is not held.param or not same_memory(param, held.weight):
                    raise no_longer_fits(f"{part.describe(param)}: it has been replaced or has moved")
                if not (
                    grad.layout == torch.strided and grad.shape == param.shape and self._is_adopted(held)
                ):
                    try:
                        part.check(param, grad)
                    except RuntimeError as error:
                        raise no_longer_fits(str(error)) from None
                for key, recorded in self._recorded.get(index, {}).items():
                    if local(held.state[key]).data_ptr() != recorded.data_ptr():
                        raise no_longer_fits(f"{part.describe(param)}: the data of its {key!r} has moved")
            now, old = part.spec, held.spec
            if now != old:
                pair = (now.rule, old.rule) if now.rule != old.rule else (now.storage, old.storage)
                number = [id(group) for group in groups].index(id(part.group))
                raise no_longer_fits(f"the options of group {number} now give {pair[0]!r}, not {pair[1]!r}")

    @torch.no_grad()
    def adopt(self, slices: list[GroupSlice]) -> None:
        """Copy any state and gradients that have been replaced into the held tensors."""
        grad_name = spec_of(self._optimizer).grad_name
        copies, states, moved = [], [], []
        for part in slices:
            for index, grad in zip(part.indices, part.grads, strict=True):
                held = self.params[index]
                if not self._is_adopted(held):
                    copies += _replaced(held.state, state := part.usable_state(held.param, index))
                    states.append((part.state, held.param, {**state, **held.state}))
                if not same_memory(grad, held.grad):
                    moved.append((held, grad))
        # A parameter may now have another's held tensor, which one of these copies will overwrite.
        copies = [(held.grad, grad) for held, grad in moved] + copies
        sources = clone_if_overwritten([source for _, source in copies], [target for target, _ in copies])
        for (held, grad), safe in zip(moved, sources, strict=False):
            if safe is not grad:
                setattr(held.param, grad_name, safe)
        for (target, _), source in zip(copies, sources, strict=True):
            target.copy_(source)
        for arguments in states:
            adopt(*arguments)

    def _is_adopted(self, held: Held) -> bool:
        state = self._optimizer.state.get(held.param, {})
        return all(state.get(key) is tensor for key, tensor in held.state.items())


def _hold(part: GroupSlice, param: Tensor, index: int, grad: Tensor, addresses: set[int]) -> Held:
    part.check(param, grad)
    if problem := layout.why_unreachable((param, grad)):
        raise RuntimeError(f"{part.describe(param)}: {problem}")
    # Later gradients are copied into this one, so it must not be shared, as autograd's gradients can be.
    if grad.data_ptr() in addresses or layout.repeats_elements(grad):
        grad = torch.empty_like(param, dtype=grad.dtype).copy_(grad)
    addresses.add(grad.data_ptr())
    state = part.usable_state(param, index)
    on_device = {key: value.to(param.device) for key, value in state.items() if key in part.spec.keys}
    return Held(param, part.spec, param.detach(), grad.detach(), on_device)


def _replaced(held: dict[str, Tensor], current: dict[str, Any]) -> list[tuple[Tensor, Tensor]]:
    """Each held tensor that `current` no longer has, with the value that it has instead."""
    return [
        (tensor, torch.as_tensor(current[key]).reshape(tensor.shape))
        for key, tensor in held.items()
        if current.get(key) is not tensor
    ]


def no_longer_fits(what: str) -> RuntimeError:
    return RuntimeError(f"The captured step no longer fits: {what}. Release it and capture again.")
