"""Options in a group that the optimizer would not read: refused by name, or translated from timm's."""

from collections.abc import Iterable
from typing import Any

from compiled_optim.rules.rule import Group

# These hold for all groups together.
NORM_KEYWORDS = {"max_grad_norm": None, "skip_nonfinite": False, "norm_group": None}


def refuse_unread(optimizer: Any, group: Group, unread: Iterable[str]) -> None:
    """Raise if a group sets an option in `unread`, unless a user's class has it among its defaults."""
    for key in (key for key in unread if group.get(key) and key not in optimizer.defaults):
        raise ValueError(f"{type(optimizer).__name__} has no option {key}, so a group cannot set it")


def refuse_norm_options(optimizer: Any, group: Group, norm_options: Iterable[Any]) -> None:
    """Raise if a group sets one of `NORM_KEYWORDS`.

    It may repeat the optimizer's value, as ZeRO's groups do.
    """
    for key, value in zip(NORM_KEYWORDS, norm_options, strict=False):
        # None and 0 would seem to exempt the group from clipping. Our own groups have a `norm_group` of None.
        is_set = bool(group.get(key)) or (key in group and key != "norm_group" and bool(value))
        if is_set and group[key] != value and key not in optimizer.defaults:
            name = type(optimizer).__name__
            raise ValueError(f"{key} holds for all groups together. Give it to {name} or to compile_step")


def absent_norm_options(optimizer: Any) -> tuple[str, ...]:
    """The norm options that no group has a key for.

    One that a group came with may differ from that in force.
    """
    holders = optimizer.defaults, *optimizer.param_groups
    return tuple(
        [key for key in ("max_grad_norm", "skip_nonfinite") if not any(key in held for held in holders)]
    )


def from_timm(optimizer: Any, groups: list[Group], unread: Iterable[str]) -> list[Group]:
    """A checkpoint's groups, with our names beside timm's. torch's classes keep timm's keys unread."""
    if all("differentiable" in group and ("capturable" in group or "fused" in group) for group in groups):
        return groups
    refused = ["corrected_weight_decay", "lr_in_momentum", *["caution"] * ("cautious" in unread)]
    for key in (key for key in refused for group in groups if group.get(key)):
        raise ValueError(f"The checkpoint does not fit {type(optimizer).__name__}, which has no option {key}")
    return [{**group, "cautious": True} if group.get("caution") else group for group in groups]
