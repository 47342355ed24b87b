"""What a step does to an optimizer besides updating the parameters that have a gradient."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from compiled_optim.rules.rule import Group

GradOf = Callable[[Tensor], Tensor | None]


class Bookkeeping:
    """The group counts and idle state of one step.

    This base has none: torch counts in each parameter's state.

    A subclass reads the optimizer when it is made, and only `count` writes. Dynamo traces all methods but
    `only_makes_state`.
    """

    def steps_taken(self, group: Group) -> Any:
        """The step count that a group's parameters share, or None if each has a count in its state."""
        return None

    def idle_state(self, grad_of: GradOf, is_steady: bool = False) -> list[Any]:
        """The arguments of `adopt` for parameters that get state although they have no gradient.

        `is_steady` promises that every parameter with a gradient has state, which may spare a search.
        """
        return []

    def count(self, skip: Tensor | None) -> None:
        """Count one step in the groups, unless `skip` is 1."""

    def only_makes_state(self, has_blank_state: bool = False) -> bool:
        """Whether the step is taken only to make state, and so must update and count nothing.

        With `has_blank_state`, the state was made ahead of this step, and is treated as missing.
        """
        return False

    def only_makes_state_flag(self, norm: Callable[[list[Tensor]], Tensor]) -> Tensor | None:
        """`only_makes_state` as a tensor, for a graph.

        None if it is known to be false without reading tensors.
        """
        return None


NO_BOOKKEEPING = Bookkeeping()
