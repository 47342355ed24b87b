"""`Rule`: the base class for an optimizer's state and formula."""

import dataclasses
import inspect
import re
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import dataclass_transform

from compiled_optim.ir.stages import StateShape
from compiled_optim.ir.whole_ops import sum_over_params

Group = dict[str, Any]
# A key that is set in the group passed to `Rule.scalars` if a precision option widens a 16-bit weight.
WIDENED = "_is_widened"
RULE_TYPES: list[type["Rule"]] = []


@dataclass_transform(kw_only_default=True, frozen_default=True)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Rule:
    """An optimizer's state and formula for one tensor. `RuleOptimizer` makes an optimizer of it.

    Name the state in `state_keys`, and define `update`, which returns the new parameter and the new state.
    Its keywords are the group's options of those names. Annotated fields are choices that it may branch on.

    Example:
        >>> class MomentumRule(co.Rule):
        ...     state_keys = ("velocity",)
        ...     def update(self, param, grad, velocity, *, lr, momentum):
        ...         velocity = momentum * velocity + grad
        ...         return param - lr * velocity, velocity
    """

    # `update(param, grad, *state, **scalars)` returns `(param, *state, *group state)`, and is pure.
    # Its keywords arrive as fp64 0-d tensors: `step` (from 1), `number_keys`, and the rest from `scalars`.
    update: ClassVar[Callable[..., tuple[Tensor, ...]]]
    # `advance(**scalars)` returns the next value of each of `number_keys`.
    advance: ClassVar[Callable[..., tuple[Tensor, ...]]]
    _keywords: ClassVar[dict[str, tuple[str, ...]]]
    _choices: ClassVar[tuple[str, ...]]
    # Whether `param_choices` is overridden, and so has to be called for every parameter.
    _asks_params: ClassVar[bool]
    # For each keyword such as `beta3`, its index in `betas`.
    _betas: ClassVar[dict[str, int]]
    # Its index in `RULE_TYPES`, by which a trace can name it.
    _number: ClassVar[int]

    maximize: bool = False

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        cls._choices = tuple(field.name for field in dataclasses.fields(cls))
        cls._asks_params = any("param_choices" in vars(base) for base in cls.__mro__ if base is not Rule)
        cls._keywords = {name: _keywords_of(getattr(cls, name, None)) for name in ("update", "advance")}
        names = [name for keywords in cls._keywords.values() for name in keywords]
        cls._betas = {name: int(name[4:]) - 1 for name in names if re.fullmatch(r"beta[1-9]\d*", name)}
        cls._number = len(RULE_TYPES)
        RULE_TYPES.append(cls)

    @classmethod
    def choices(cls, group: Group) -> dict[str, Any]:
        """The fields' values. By default each is the group's option of the same name."""
        return {name: group[name] for name in cls._choices if name in group}

    @classmethod
    def param_choices(cls, param: Tensor) -> dict[str, Any]:
        """The values of fields that depend on the parameter, such as on its number of dimensions."""
        return {}

    @classmethod
    def for_group(cls, group: Group) -> "Rule":
        return cls(**cls.choices(group))

    @property
    def state_keys(self) -> tuple[str, ...]:
        """The state, in the order that `update` takes it."""
        return ()

    @property
    def state_shapes(self) -> dict[str, StateShape]:
        """For state of another shape: "rows", "columns", "tensor", or a function of the parameter's shape."""
        return {}

    @property
    def group_keys(self) -> tuple[str, ...]:
        """Group options that the rule updates, each one number. `update` returns their next values last."""
        return ()

    @staticmethod
    def total(values: Tensor | float) -> Tensor:
        """For `update`: the sum of `values` over every parameter that the step updates, in all groups."""
        return sum_over_params((values if isinstance(values, Tensor) else torch.ones(()) * values).sum())

    @property
    def number_keys(self) -> tuple[str, ...]:
        """State that is one number per parameter, besides `step`."""
        return ()

    @property
    def second_moments(self) -> tuple[str, ...]:
        """State that is never negative and that the update divides by, so it must not round to zero."""
        return ()

    @property
    def wide_keys(self) -> tuple[str, ...]:
        """State that `state_dtype` must not narrow."""
        return ()

    @property
    def counts_steps(self) -> bool:
        """Whether the state has a `step` count. Without one, `step` is 1 for new state and 2 otherwise."""
        return True

    @property
    def needs_exact_count(self) -> bool:
        """Whether state without a `step` is an error. If False, such state counts as having had one step."""
        return self.counts_steps

    def initial(self, group: Group) -> dict[str, Any]:
        """The first value of state that does not start at zero: a number, or a function of the weight."""
        return {}

    def scalars(self, group: Group) -> dict[str, Any]:
        """The hyperparameters. By default each is the group's option of that name, or one of `betas`."""
        from_state = ("step", *self.number_keys)
        return {
            name: group["betas"][self._betas[name]]
            if name in self._betas and name not in group
            else group[name]
            for name in (*self._keywords["update"], *self._keywords["advance"])
            if name not in from_state
        }

    def sparse_refusal(self, group: Group) -> str | None:
        """Why a sparse gradient is refused here, or None if it is accepted."""
        return f"{self.name} does not support sparse gradients"

    @property
    def name(self) -> str:
        return type(self).__name__.removesuffix("Rule")


def call_rule(rule: Rule, method: str, scalars: dict[str, Any], *tensors: Tensor) -> tuple[Tensor, ...]:
    """Call `update` or `advance` with the scalars that it names."""
    known = {**scalars, "step": scalars["steps_taken"] + 1}
    return getattr(rule, method)(*tensors, **{name: known[name] for name in rule._keywords[method]})


def advance_reads(rule: Rule, name: str) -> bool:
    return name in rule._keywords["advance"]


def _keywords_of(function: Any) -> tuple[str, ...]:
    parameters = inspect.signature(function).parameters.values() if function else ()
    return tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
