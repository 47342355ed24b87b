"""What a rule provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

from torch import Tensor

Group = dict[str, Any]


class Rule(ABC):
    """A frozen dataclass whose fields are the choices that change the formula. Values are scalars."""

    # The formula itself: `update(param, grad, *state, **scalars)` returns `(param, *state)`. It is a
    # pure, element-wise function; the scalars are fp64 0-d tensors.
    update: Callable[..., tuple[Tensor, ...]]

    @classmethod
    @abstractmethod
    def for_group(cls, group: Group) -> Self: ...

    @property
    def counts_steps(self) -> bool:
        """Whether the state has a `step` count."""
        return True

    @property
    @abstractmethod
    def state_keys(self) -> tuple[str, ...]:
        """State of the parameter's shape, which starts as zeros."""

    @abstractmethod
    def scalars(self, group: Group, steps_taken: Any) -> dict[str, Any]:
        """The formula's scalars. Without a count, `steps_taken` is 0 for new state and 1 otherwise."""

    @abstractmethod
    def sparse_refusal(self, group: Group) -> str | None:
        """Why torch refuses a sparse gradient here, or None if it accepts one."""
