"""All that decides what a parameter's state holds, and how a step changes it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch

from compiled_optim.rules.rule import Rule
from compiled_optim.storage.formats import Format
from compiled_optim.storage.options import DEFAULTS, storage_for
from compiled_optim.storage.storage import Storage, scale_key


@dataclass(frozen=True)
class StateSpec:
    rule: Rule
    storage: Storage
    # Whether the parameter has a `step` of its own.
    counted: bool
    # State that is one number, and reaches a kernel as a scalar.
    number_keys: tuple[str, ...] = field(compare=False)
    # The scalars that can differ between the parameters of a group.
    row_scalars: tuple[str, ...] = field(compare=False)

    @property
    def keys(self) -> tuple[str, ...]:
        return (*self.storage.keys, *self.number_keys)

    def trusting_master(self) -> "StateSpec":
        """Without the per-element comparison of an fp32 master with its weight."""
        if self.storage.master != Format(torch.float32):
            return self
        return dataclasses.replace(self, storage=dataclasses.replace(self.storage, reconciles=False))


def make_state_spec(
    rule: Rule,
    weight: torch.dtype,
    asked: tuple[Any, ...],
    state_dtypes: tuple[torch.dtype, ...],
    guards_fp16: bool,
    counts_by_group: bool,
) -> StateSpec:
    """`asked` has the storage keywords and `differentiable`. The last three are `OptimizerSpec`'s."""
    options = dict(zip((*DEFAULTS, "differentiable"), asked, strict=True))
    narrow = options["state_dtype"]
    wide = narrow and (torch.float64 if weight == torch.float64 else torch.float32)
    chosen = state_dtypes or [wide if key in rule.wide_keys else narrow for key in rule.state_keys]
    dtypes = dict(zip(rule.state_keys, chosen, strict=True))
    storage = storage_for(options, weight, dtypes, rule.second_moments, guards_fp16)

    counted = not counts_by_group and (rule.counts_steps or storage.stochastic)
    numbers = (*rule.number_keys, *(scale_key(key) for key in storage.scaled))
    row_scalars = ("steps_taken", *numbers, "seed") if storage.stochastic else ("steps_taken", *numbers)
    return StateSpec(rule, storage, counted, ("step", *numbers) if counted else numbers, row_scalars)
