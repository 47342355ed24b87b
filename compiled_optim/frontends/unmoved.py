"""Confirms in one native pass that a recorded step still fits, which spares a replay Python's checks."""

from array import array
from itertools import compress
from operator import ne
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.tensors import guard
from compiled_optim.frontends.held import HeldTensors
from compiled_optim.step.begin import Step
from compiled_optim.step.native_scan import AddressScan, ScanResult
from compiled_optim.step.selection import GroupSlice


class Unmoved:
    """Checks that weights and state are where `HeldTensors` last adopted them. Gradients may move."""

    def __init__(self, scan: AddressScan, seen: ScanResult, held: HeldTensors, parts: list[Any]) -> None:
        self._scan, self._outline, self._parts = scan, seen.outline, parts
        rows = [held.params[int(place)] for place in seen.places]
        self._params, self._grads = [row.param for row in rows], [row.grad for row in rows]
        self._addresses = array("Q", map(Tensor.data_ptr, self._grads))
        self._same_layout, self._storages = guard(self._grads), set(_storages(self._grads))
        self._copies: tuple[list[Tensor], list[Tensor]] = [], []

    @classmethod
    def after_adopting(cls, step: Step, held: HeldTensors, slices: list[GroupSlice]) -> "Unmoved | None":
        """None if the scan cannot serve this step, or is still being built."""
        groups = list(map(id, step.optimizer.param_groups))
        parts = {groups.index(id(part.group)): part for part in slices}
        is_uniform = len(parts) == len(slices) and all(
            grad.dtype == (row := held.params[index]).grad.dtype and row.grad.stride() == row.weight.stride()
            for part in slices
            for index, grad in zip(part.indices, part.grads, strict=True)
        )
        specs = [parts[number].spec if number in parts else None for number in range(len(groups))]
        if not is_uniform or (scan := AddressScan.if_built(specs, held.device)) is None:
            return None
        try:
            seen = scan.look(step.optimizer, step.spec)
        finally:
            scan.release()
        described = [(number, part.spec, part.params, part.indices) for number, part in parts.items()]
        return None if seen is None or not seen.places else cls(scan, seen, held, described)

    def slices(self, step: Step) -> list[GroupSlice] | None:
        """The step's slices, without gradients. None if anything else has changed. `release` must follow."""
        optimizer, spec, slices = step.optimizer, step.spec, []
        seen = self._scan.look(optimizer, spec)
        if seen is None or seen.outline != self._outline:
            return None
        for number, state_spec, params, indices in self._parts:
            group = optimizer.param_groups[number]
            if spec.state_spec(group, params[0]) != state_spec:
                return None
            options, taken = spec.options(group), step.bookkeeping.steps_taken(group)
            shared = optimizer.state, group, options, optimizer, spec.holders(optimizer, group)
            slices.append(
                GroupSlice(state_spec, state_spec.scalars(options), taken, params, (), indices, *shared)
            )
        if seen.grad_addresses != self._addresses:
            grads: list[Any] = [param.grad for param in self._params]
            is_moved = list(map(ne, seen.grad_addresses, self._addresses))
            moved = list(compress(grads, is_moved))
            # A parameter may now have another's held gradient, which one of the copies would overwrite.
            if not self._same_layout(*grads) or not self._storages.isdisjoint(_storages(moved)):
                return None
            self._copies = list(compress(self._grads, is_moved)), moved
        return slices

    def adopt(self) -> None:
        """Copy the gradients that have moved, and tell autograd what the replay will write."""
        if self._copies[0]:
            torch._foreach_copy_(*self._copies)
        self._scan.mark_written()

    def release(self) -> None:
        self._copies = [], []
        self._scan.release()


def _storages(tensors: list[Tensor]) -> list[int]:
    return [tensor.untyped_storage().data_ptr() for tensor in tensors]
