"""The torch.optim classes that have a rule, and a way to run their own code on some parameters."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from compiled_optim.rules.adam import AdamRule
from compiled_optim.rules.rule import Group, Rule
from compiled_optim.rules.sgd import SGDRule

# AdamW is a subclass of Adam that inherits its step.
RULES: dict[type[torch.optim.Optimizer], type[Rule]] = {torch.optim.Adam: AdamRule, torch.optim.SGD: SGDRule}


def without_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """torch wraps a class's `step` in its hook runner when the first instance is made."""
    return inspect.unwrap(step, stop=lambda function: not hasattr(function, "hooked"))


def stock_class(optimizer: torch.optim.Optimizer) -> type[torch.optim.Optimizer] | None:
    return next((cls for cls in RULES if isinstance(optimizer, cls)), None)


def rule_type_of(optimizer: torch.optim.Optimizer) -> type[Rule]:
    return next(rule for cls, rule in RULES.items() if isinstance(optimizer, cls))


def run_stock_step(optimizer: torch.optim.Optimizer, groups: list[Group]) -> None:
    """torch's own update of `groups`, sharing the optimizer's state, without hooks."""
    cls = stock_class(optimizer)
    assert cls is not None
    view = object.__new__(cls)
    view.__dict__.update(defaults=optimizer.defaults, state=optimizer.state, param_groups=groups)
    without_hooks(cls.step)(view)
