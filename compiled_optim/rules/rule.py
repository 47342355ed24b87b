"""What a rule provides."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor
from typing_extensions import Self, dataclass_transform

Group = dict[str, Any]
_BETAS = {"beta1": 0, "beta2": 1}


@dataclass_transform(kw_only_default=True, frozen_default=True)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Rule:
    """An optimizer's state and formula. A subclass becomes a frozen dataclass of the formula's choices."""

    # `update(param, grad, *state, **scalars)` returns `(param, *state)`, and is pure and element-wise.
    # Its keywords arrive as fp64 0-d tensors: `step` (from 1), `number_keys`, and the rest from `scalars`.
    update: ClassVar[Callable[..., tuple[Tensor, ...]]]
    # `advance(**scalars)` returns the next value of each of `number_keys`.
    advance: ClassVar[Callable[..., tuple[Tensor, ...]]]
    _keywords: ClassVar[dict[str, tuple[str, ...]]]
    _choices: ClassVar[tuple[str, ...]]

    maximize: bool = False

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        cls._choices = tuple(field.name for field in dataclasses.fields(cls))
        cls._keywords = {name: _keywords_of(getattr(cls, name, None)) for name in ("update", "advance")}

    @classmethod
    def choices(cls, group: Group) -> dict[str, Any]:
        """The fields' values. By default each is the group's option of the same name."""
        return {name: group[name] for name in cls._choices if name in group}

    @classmethod
    def for_group(cls, group: Group) -> Self:
        return cls(**cls.choices(group))

    @property
    def state_keys(self) -> tuple[str, ...]:
        """State of the parameter's shape, in the order that `update` takes it."""
        return ()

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
        """False if state that comes without its count may be taken to have had one step."""
        return self.counts_steps

    def initial(self, group: Group) -> dict[str, Any]:
        """The first value of state that does not start at zero."""
        return {}

    def scalars(self, group: Group) -> dict[str, Any]:
        """The hyperparameters. By default each is the group's option of that name, or one of `betas`."""
        own = ("step", *self.number_keys)
        return {
            name: group["betas"][_BETAS[name]] if name in _BETAS and name not in group else group[name]
            for name in (*self._keywords["update"], *self._keywords["advance"])
            if name not in own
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
