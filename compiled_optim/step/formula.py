"""A rule joined with its storage: the function that is traced, or run as it is."""

import dataclasses
import functools

import torch

from compiled_optim.kernel.update import Update
from compiled_optim.rules.rule import Rule
from compiled_optim.storage import plain


def apply_rule(rule: Rule, scalars: dict[str, torch.Tensor], row: tuple[torch.Tensor, ...]) -> None:
    """Update `(param, grad, *state)` in place. `grad_factor` and `skip` are optional scalars of any rule."""
    own = {name: value for name, value in scalars.items() if name not in ("grad_factor", "skip")}
    param, grad, *state = plain.load(row)
    if "grad_factor" in scalars:
        grad = grad * scalars["grad_factor"]
    new = rule.update(param, grad, *state, **own)
    if "skip" in scalars:
        skip = scalars["skip"] != 0
        new = tuple(torch.where(skip, old, value) for old, value in zip((param, *state), new, strict=True))
    plain.store((row[0], *row[2:]), new)


@dataclasses.dataclass(frozen=True)
class RuleFormula:
    rule: Rule
    scalar_names: tuple[str, ...]

    def __call__(self, *inputs: torch.Tensor) -> None:
        count = len(self.scalar_names)
        apply_rule(self.rule, dict(zip(self.scalar_names, inputs[:count], strict=True)), inputs[count:])

    def __str__(self) -> str:
        gates = [name for name in self.scalar_names if name in ("grad_factor", "skip")]
        options = ", ".join([*(name for name, chosen in vars(self.rule).items() if chosen), *gates])
        return f"{type(self.rule).__name__.removesuffix('Rule')}({options})"


@functools.cache
def rule_update(rule: Rule, scalar_names: tuple[str, ...], dtypes: tuple[torch.dtype, ...]) -> Update:
    return Update(RuleFormula(rule, scalar_names), len(scalar_names), dtypes, (0, *range(2, len(dtypes))))
