"""Where an optimizer counts its steps: with each parameter, as torch does, or with each group."""

import copy
import functools
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from compiled_optim.rules.rule import Group


class ParamCounter:
    """`step` is in each parameter's state, and is advanced with the rest of it."""

    # The keys of a group that hold its count.
    group_keys: tuple[str, ...] = ()

    @staticmethod
    def steps_taken(group: Group) -> Any:
        """The count that all of a group's parameters share, or None."""
        return None

    @staticmethod
    def advance(groups: list[Group], skip: Tensor | None) -> None:
        """Count one step in the groups, unless `skip` is 1."""

    @classmethod
    def begin(cls, optimizer: Any) -> Callable[[Tensor | None], None]:
        """Ready the counts for a step. Returns what counts that step, given the skip flag."""
        return functools.partial(cls.advance, optimizer.param_groups)

    @staticmethod
    def load(group: Group, states: list[dict[str, Any]], capturable: bool) -> None:
        """Move a checkpoint's counts to where this counter keeps them."""
        if "step" in group and "bias_correction" in group:  # It is FusedAdam's.
            count = float(group.pop("step"))
            for state in filter(None, states):
                state.setdefault("step", count)


class GroupCounter(ParamCounter):
    """FusedAdam's way: a group counts every step, even without gradients. A capturable count is a tensor."""

    group_keys = ("step",)

    @staticmethod
    def steps_taken(group: Group) -> Any:
        return group.get("step", 0)

    @staticmethod
    def advance(groups: list[Group], skip: Tensor | None) -> None:
        for group in groups:
            count = group.get("step", 0)
            if isinstance(count, Tensor):
                count.add_(1 if skip is None else (1 - skip).to(count))
            else:  # Not capturable, so a skipped step does not get this far.
                group["step"] = count + 1

    @classmethod
    def begin(cls, optimizer: Any) -> Callable[[Tensor | None], None]:
        """Parameters that take turns in the groups each keep a count, which their group takes on.

        DeepSpeed's ZeRO-3 lists one flat parameter at a time, and leaves the other groups empty. A group is
        thus stepped several times in an iteration, but a parameter only once.
        """
        groups, states = optimizer.param_groups, optimizer.state
        have_counts = "step" in next(filter(_is_state, reversed(states.values())), ())
        listed = [(group, param) for group in groups for param in islice(group["params"], 2)]
        if len(listed) != 1 or not any(_is_state(own) and p is not listed[0][1] for p, own in states.items()):
            for state in filter(_is_state, states.values() if have_counts else ()):
                state.pop("step", None)
            return super().begin(optimizer)

        ((group, param),) = listed
        count = group.get("step", 0)
        # So far all have had the same count, unless this group was itself left out, as in ZeRO-2.
        if not have_counts and count:
            for state in filter(_is_state, states.values()):
                state["step"] = copy.deepcopy(count)
        own = states[param].get("step", count) if _is_state(states.get(param)) else 0
        group["step"] = count.copy_(torch.as_tensor(own)) if isinstance(count, Tensor) else int(own)

        def count_turn(skip: Tensor | None) -> None:
            cls.advance([group], skip)
            states[param]["step"] = copy.deepcopy(group["step"])

        return count_turn

    @staticmethod
    def load(group: Group, states: list[dict[str, Any]], capturable: bool) -> None:
        counts = [state.pop("step", 0) for state in states]
        if "step" in group:
            group["step"] = group["step"] if capturable else int(group["step"])
        elif capturable or states:
            group["step"] = int(max(counts, default=0))


def _is_state(state: Any) -> bool:
    return isinstance(state, dict) and bool(state)
