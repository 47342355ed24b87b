"""Everything that a step will write. Making a plan changes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir.kernel import Scalar
from compiled_optim.rules.rule import Group, Rule, call_rule
from compiled_optim.state.init import State, adopt
from compiled_optim.state.scalars import ScalarState
from compiled_optim.step.batch import Batch
from compiled_optim.step.formula import unless_skipped
from compiled_optim.step.scaling import GradScaling


@dataclass
class Plan:
    gate: GradScaling
    by_kind: dict[int, Batch] = field(default_factory=dict)
    # Parameters that no kernel can take, with their group and the reason.
    left_over: list[tuple[Group, Tensor, str]] = field(default_factory=list)
    new_state: list[tuple[Tensor, State]] = field(default_factory=list)
    counts: list[ScalarState] = field(default_factory=list)
    new_numbers: list[tuple[ScalarState, Tensor]] = field(default_factory=list)
    # DTensors, whose version counters are not those of their local tensors.
    sharded: list[Tensor] = field(default_factory=list)
    # Weights with a master that the kernel does not compare with them.
    trusted: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @property
    def batches(self) -> list[Batch]:
        return list(self.by_kind.values())

    def advance_numbers(
        self, rule: Rule, shared: dict[str, Scalar], taken: Sequence[Any], numbers: dict[str, ScalarState]
    ) -> None:
        """Work out the rule's own numbers for all of a group's rows at once."""
        values = [*shared.values(), taken[0], *(own.values[0] for own in numbers.values())]
        device = next(
            (v.device for v in values if isinstance(v, Tensor) and not v.is_cpu), torch.device("cpu")
        )
        scalars = {name: _on(device, value) for name, value in shared.items()}
        if isinstance(taken[0], Tensor):
            scalars["steps_taken"] = torch.stack([_on(device, count) for count in taken])
        else:
            scalars["steps_taken"] = torch.tensor(taken, dtype=torch.float64, device=device)
        old = {key: numbers[key].vector(device) for key in rule.number_keys}
        for key, new in zip(old, call_rule(rule, "advance", {**scalars, **old}), strict=True):
            new = unless_skipped(scalars.get("skip"), old[key], new.expand_as(old[key]))
            self.new_numbers.append((numbers[key], new))

    def commit(self, optimizer: Any) -> None:
        for param, state in self.new_state:
            adopt(optimizer, param, state)
        for counts in self.counts:
            counts.count_step(self.gate.skip)
        for numbers, new in self.new_numbers:
            numbers.write(new)
        torch.autograd.graph.increment_version(self.sharded)


def _on(device: torch.device, value: Scalar) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device, torch.float64)
    return torch.full((), value, dtype=torch.float64, device=device)
