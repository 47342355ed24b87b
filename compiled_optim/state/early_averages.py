"""Restarts moving averages that were made before the first real step, from the weights of that step.

State can be made early: by Adagrad's constructor, by `capture`, by a step that is skipped, or by the step at
a learning rate of zero that torch's checkpointing takes. Weights are often loaded only after that.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.tensors import version_of
from compiled_optim.rules.rule import Group
from compiled_optim.state.bookkeeping import Bookkeeping
from compiled_optim.state.groups import params_of
from compiled_optim.state.shards import local
from compiled_optim.storage.storage import EMA


class EarlyAverages:
    def __init__(self) -> None:
        # Weak references to a weight and its average, and the average's version. If that changes, the user
        # has written the average, and it is left alone.
        self.marks: list[tuple[Any, Any, int]] = []
        # The skip flag of the step that made the marks. If it is 0, that step was real.
        self._skip: Tensor | None = None

    def mark(self, optimizer: Any, skip: Tensor | None = None) -> None:
        self._skip, self.marks = (
            skip,
            [
                (weakref.ref(param), weakref.ref(state[EMA]), version_of(state[EMA]))
                for param in params_of(optimizer)
                if EMA in (state := optimizer.state.get(param, {})) and not state[EMA].is_inference()
            ],
        )

    @torch.no_grad()
    def restart(self) -> None:
        """Give each early average its weight's present value."""
        marks, self.marks = self.marks, []
        if marks and self._skip is not None and not self._skip.item():
            return
        self._skip = None
        for weight_ref, average_ref, version in marks:
            weight, average = weight_ref(), average_ref()
            if weight is None or average is None or version_of(average) != version:
                continue
            if local(average).shape == local(weight).shape and not weight.is_meta:
                local(average).copy_(local(weight))
                self.marks.append((weight_ref, average_ref, version_of(average)))


class BeforeFirstRealStep(Bookkeeping):
    """Wraps a step's bookkeeping. It marks the averages as early for as long as no step moves a weight."""

    def __init__(self, optimizer: Any, averages: EarlyAverages, counts: Bookkeeping) -> None:
        self._optimizer, self._averages, self._counts = optimizer, averages, counts

    def steps_taken(self, group: Group) -> Any:
        return self._counts.steps_taken(group)

    def count(self, skip: Tensor | None) -> None:
        self._counts.count(skip)
        rates = [group.get("lr") for group in self._optimizer.param_groups]
        # Reading a rate from a device would stall the step.
        if all(getattr(lr, "is_cpu", True) and lr == 0 for lr in rates):
            self._averages.mark(self._optimizer)
        elif skip is not None:
            self._averages.mark(self._optimizer, skip.clone())
        else:
            self._averages.marks.clear()
