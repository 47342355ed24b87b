"""What a step does to an optimizer besides updating the parameters that have a gradient."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from compiled_optim.rules.rule import Group

GradOf = Callable[[Tensor], Tensor | None]


class Bookkeeping:
    """One step's. This base does nothing, since torch's way keeps a count in each parameter's state.

    A subclass reads the optimizer when it is made, and only `count` writes. Dynamo traces all methods but
    `only_makes_state`.
    """

    def steps_taken(self, group: Group) -> Any:
        """The count that all of a group's parameters share, or None if their state tells."""
        return None

    def idle_state(self, grad_of: GradOf, is_steady: bool = False) -> list[Any]:
        """The arguments of `adopt` for parameters that get state although they have no gradient.

        `is_steady` says that those with a gradient all have state, which may spare a search.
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
        """`only_makes_state` as a tensor, for a graph. None if it is false whatever the tensors hold."""
        return None


NO_BOOKKEEPING = Bookkeeping()
