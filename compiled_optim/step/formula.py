"""A rule joined with its storage: the function that is traced, or run as it is."""

import dataclasses
import functools
import numbers

import torch

from compiled_optim.kernel.update import Scalar, Update
from compiled_optim.rules.rule import Group, Rule
from compiled_optim.storage import plain


def apply_rule(rule: Rule, scalars: dict[str, torch.Tensor], row: tuple[torch.Tensor, ...]) -> None:
    """Update `(param, grad, *state)` in place."""
    plain.store((row[0], *row[2:]), rule.update(*plain.load(row), **scalars))


@dataclasses.dataclass(frozen=True)
class RuleFormula:
    rule: Rule
    scalar_names: tuple[str, ...]

    def __call__(self, *inputs: torch.Tensor) -> None:
        count = len(self.scalar_names)
        apply_rule(self.rule, dict(zip(self.scalar_names, inputs[:count], strict=True)), inputs[count:])

    def __str__(self) -> str:
        options = ", ".join(name for name, chosen in vars(self.rule).items() if chosen)
        return f"{type(self.rule).__name__.removesuffix('Rule')}({options})"


@functools.cache
def rule_update(rule: Rule, scalar_names: tuple[str, ...], dtypes: tuple[torch.dtype, ...]) -> Update:
    return Update(RuleFormula(rule, scalar_names), len(scalar_names), dtypes, (0, *range(2, len(dtypes))))


def read_scalars(rule: Rule, group: Group, steps_taken: Scalar) -> dict[str, Scalar]:
    """The rule's scalars as floats; those on a device stay there."""
    scalars = rule.scalars(group, steps_taken)
    for name, value in scalars.items():
        if isinstance(value, float | int | numbers.Real):
            scalars[name] = float(value)
        elif isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
            scalars[name] = float(value.item()) if value.is_cpu else value.reshape(())
        else:
            raise TypeError(f"{name} must be one real number, but is {value!r}")
    return scalars
