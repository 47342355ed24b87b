"""The torch.optim classes that have a rule, and a way to run torch's code for them on some parameters."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from compiled_optim.rules.adadelta import AdadeltaRule
from compiled_optim.rules.adafactor import AdafactorRule
from compiled_optim.rules.adagrad import AdagradRule
from compiled_optim.rules.adam import AdamRule
from compiled_optim.rules.adamax import AdamaxRule
from compiled_optim.rules.asgd import ASGDRule
from compiled_optim.rules.nadam import NAdamRule
from compiled_optim.rules.radam import RAdamRule
from compiled_optim.rules.rmsprop import RMSpropRule
from compiled_optim.rules.rprop import RpropRule
from compiled_optim.rules.rule import Group, Rule
from compiled_optim.rules.sgd import SGDRule

RULES: dict[type[torch.optim.Optimizer], type[Rule]] = {
    torch.optim.Adam: AdamRule,  # AdamW is a subclass that inherits its step.
    torch.optim.SGD: SGDRule,
    torch.optim.Adadelta: AdadeltaRule,
    torch.optim.Adafactor: AdafactorRule,
    torch.optim.Adagrad: AdagradRule,
    torch.optim.Adamax: AdamaxRule,
    torch.optim.ASGD: ASGDRule,
    torch.optim.NAdam: NAdamRule,
    torch.optim.RAdam: RAdamRule,
    torch.optim.RMSprop: RMSpropRule,
    torch.optim.Rprop: RpropRule,
}
# The keys of a group that each class reads. `fused` and `capturable` say only where and how a step runs.
OPTIONS = {cls: (*inspect.signature(cls).parameters, "fused", "capturable") for cls in RULES}
# Classes that are never compiled, each with the reason.
LEFT_TO_TORCH: dict[type[torch.optim.Optimizer], str] = {
    torch.optim.LBFGS: "its line search branches on the loss",
    torch.optim.SparseAdam: "its gradients are sparse",
}


def without_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """Unwrap `step` from the hook runner, which torch adds when a class's first instance is made."""
    return inspect.unwrap(step, stop=lambda function: not hasattr(function, "hooked"))


def stock_class(optimizer: torch.optim.Optimizer) -> type[torch.optim.Optimizer] | None:
    found = [cls for cls in RULES if isinstance(optimizer, cls)]
    return found[0] if found else None  # Dynamo in torch 2.7 cannot trace `next` with a default.


def run_stock_step(optimizer: torch.optim.Optimizer, groups: list[Group]) -> None:
    """Run torch's update on `groups` and the optimizer's state, without hooks."""
    cls = stock_class(optimizer)
    assert cls is not None
    view = object.__new__(cls)
    view.__dict__.update(defaults=optimizer.defaults, state=optimizer.state, param_groups=groups)
    without_hooks(cls.step)(view)
