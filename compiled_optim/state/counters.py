"""Where an optimizer counts its steps: with each parameter, as torch does, or with each group."""

from typing import Any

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

    @staticmethod
    def load(group: Group, states: list[dict[str, Any]], capturable: bool) -> None:
        counts = [state.pop("step", 0) for state in states]
        if "step" in group:
            group["step"] = group["step"] if capturable else int(group["step"])
        elif capturable or states:
            group["step"] = int(max(counts, default=0))
