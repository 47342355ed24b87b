"""A `Plan`: everything that one step will write. Making one changes nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir.kernel import Scalar
from compiled_optim.rules.rule import Group, Rule, advance_reads, call_rule
from compiled_optim.state.init import State, adopt
from compiled_optim.state.scalars import ScalarState
from compiled_optim.step.scaling import GradScaling
from compiled_optim.step.selection import GroupSlice
from compiled_optim.storage.storage import unless_skipped
from compiled_optim.targets.base import Bucket


@dataclass
class Plan:
    scaling: GradScaling = field(default_factory=GradScaling)
    buckets: list[Bucket] = field(default_factory=list)
    # Parameters that no kernel can take, each with the reason.
    leftovers: list[tuple[GroupSlice, str]] = field(default_factory=list)

    # The rest is for `commit`. First, the arguments of `adopt`.
    new_state: list[tuple[Any, Tensor, State]] = field(default_factory=list)
    # Each advances some step counts or other scalar state, given the skip flag.
    counts: list[Callable[[Tensor | None], None]] = field(default_factory=list)
    # Each entry has the groups to update, their rule's `group_keys`, and the bucket and row whose update
    # returns the new values.
    group_state: list[tuple[Sequence[Group], tuple[str, ...], Bucket, int]] = field(default_factory=list)
    # For each entry of `group_state`, the values that its row returned.
    results: list[list[Tensor]] = field(default_factory=list)
    # DTensors, whose version counters are not those of their local tensors.
    sharded: list[Tensor] = field(default_factory=list)
    # Whether `commit` reads the skip flag back, so that a skipped step does not even make state.
    reads_skip: bool = False
    # Whether the native scan made it. One of `counts` then tells autograd what was written.
    is_scanned: bool = False
    # Whether `buckets` is the list of a `SteadyStep`: element-wise kernels, with new addresses and scalars.
    is_steady: bool = False

    def include(self, closing: "Plan") -> None:
        """Commit another plan's state and counts after this one's."""
        self.new_state += closing.new_state
        self.counts += closing.counts

    def add_group_state(self, groups: Sequence[Group], rule: Rule, bucket: Bucket, row: int) -> None:
        """Take the groups' new state from this row, unless one is already chosen. All rows give the same."""
        if rule.group_keys and not any(groups[0] is known[0] for known, *_ in self.group_state):
            self.group_state.append((groups, rule.group_keys, bucket, row))

    def advance_scalar_state(
        self, rule: Rule, shared: dict[str, Scalar], taken: Sequence[Any], state: dict[str, ScalarState]
    ) -> None:
        """Work out the next values of the rule's `number_keys`, for all of a group's rows at once."""
        shared = {name: value for name, value in shared.items() if name != "skip"}  # `commit` applies it.
        values = [
            *_read_by(rule, shared).values(),
            taken[0],
            *(number.values[0] for number in state.values()),
        ]
        device = next(
            (v.device for v in values if isinstance(v, Tensor) and not v.is_cpu), torch.device("cpu")
        )
        if isinstance(taken[0], Tensor):
            counts = torch.stack([_on(device, count) for count in taken])
        else:
            counts = torch.tensor(taken, dtype=torch.float64, device=device)
        old = {key: state[key].vector(device) for key in rule.number_keys}
        new = next_numbers(rule, {**shared, "steps_taken": counts, **old}, device)
        self.counts += [partial(state[key].advance_to, value) for key, value in zip(old, new, strict=True)]

    def commit(self) -> None:
        """Once the kernels have run: store new state, tell autograd, and advance the counts."""
        skip = self.scaling.skip
        if self.reads_skip and skip is not None:
            if skip.item():
                return
            skip = None
        for states, param, state in self.new_state:
            adopt(states, param, state)
        for (groups, keys, _, _), results in zip(self.group_state, self.results, strict=True):
            for key, result in zip(keys, results, strict=True):
                value = result.item() if result.is_cpu else result.clone()
                for group in groups:
                    group[key] = value
        if not self.is_scanned:
            written = [b.columns[index] for b in self.buckets if b.columns for index in b.key.writes]
            # torch 2.7 cannot trace `filter(None, ...)`.
            for tensors in [column for column in (*written, self.sharded) if column]:
                torch.autograd.graph.increment_version(tensors)
        for count_step in self.counts:
            count_step(skip)


def next_numbers(rule: Rule, values: dict[str, Scalar], device: torch.device) -> list[Tensor]:
    """The next values of the rule's `number_keys`, from the step's scalars and their present values."""
    scalars = {name: _on(device, value) for name, value in _read_by(rule, values).items()}
    pairs = zip(map(scalars.__getitem__, rule.number_keys), call_rule(rule, "advance", scalars), strict=True)
    return [unless_skipped(scalars.get("skip"), old, new.expand_as(old)) for old, new in pairs]


def _read_by(rule: Rule, values: dict[str, Scalar]) -> dict[str, Scalar]:
    """Keep only what `advance` reads, so that a GPU clip factor does not move CPU state to the GPU."""
    always = "skip", "steps_taken", *rule.number_keys
    return {name: value for name, value in values.items() if name in always or advance_reads(rule, name)}


def _on(device: torch.device, value: Scalar) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device, torch.float64)
    return torch.full((), value, dtype=torch.float64, device=device)
