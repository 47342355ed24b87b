"""Reads from an optimizer which parameters a step updates, and with what. Dynamo can trace all of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from compiled_optim.rules.rule import Group
from compiled_optim.state.bookkeeping import GradOf
from compiled_optim.state.casts import has_been_bf16
from compiled_optim.state.init import State, init_or_convert_state
from compiled_optim.state.spec import OptimizerSpec, StateSpec
from compiled_optim.state.validate import describe, why_no_step


@dataclass
class GroupSlice:
    """Parameters of one group that have a gradient and share a dtype and a rule."""

    spec: StateSpec
    # The rule's hyperparameters, as numbers or one-element tensors.
    scalars: dict[str, Any]
    # The step count that these parameters share, or None if each has a count in its state.
    steps_taken: Any
    params: Sequence[Tensor]
    grads: Sequence[Any]
    # Each parameter's position in the optimizer, which seeds its stochastic rounding.
    indices: Sequence[int]
    # `optimizer.state`, or a dict that stands in for it.
    state: Any
    # The group, and its options as the optimizer applies them.
    group: Group
    options: Group
    # None if the tensors are a graph's inputs, and not the optimizer's.
    optimizer: Any = None
    # The dicts that receive the next values of the rule's `group_keys`.
    holders: Sequence[Group] = ()

    def only(self, rows: list[int]) -> "GroupSlice":
        columns: tuple[Any, ...] = self.params, self.grads, self.indices
        params, grads, indices = ([column[row] for row in rows] for column in columns)
        shared = self.state, self.group, self.options, self.optimizer, self.holders
        return GroupSlice(self.spec, self.scalars, self.steps_taken, params, grads, indices, *shared)

    def check(self, param: Tensor, grad: Tensor | None) -> None:
        """Raise, naming the parameter, if its gradient or state rules a step out."""
        if problem := why_no_step(self.spec, self.options, param, grad, self.state.get(param, {})):
            raise RuntimeError(f"{self.describe(param)}: {problem}")

    def describe(self, param: Tensor) -> str:
        if self.optimizer is None:
            return f"a parameter of shape {tuple(param.shape)}"
        return describe(self.optimizer.param_groups, param)

    def usable_state(self, param: Tensor, index: int) -> State:
        """The parameter's state if it is in the right form, and otherwise a new dict that is."""
        may_be_narrow = self.optimizer is not None and self.options.get("fused")
        widen = bool(may_be_narrow) and has_been_bf16(self.optimizer, index, param.dtype)
        return init_or_convert_state(self.spec, self.options, param, self.state.get(param, {}), widen=widen)

    def count_for(self, is_new: bool) -> Any:
        """The steps taken by a parameter whose state has no `step`."""
        return int(not is_new) if self.steps_taken is None else self.steps_taken


def select(
    optimizer: Any,
    spec: OptimizerSpec,
    steps_taken: Callable[[Group], Any],
    grad_of: GradOf,
    only: dict[int, list[int]] | None,
) -> list[GroupSlice]:
    """Slices of the parameters that have a gradient. `only` maps group numbers to the indices to consider."""
    slices, first = [], 0
    for number, group in enumerate(optimizer.param_groups):
        listed, options = group["params"], spec.options(group)
        indices: Sequence[int]
        if only is None:
            params, indices = list(listed), range(first, first + len(listed))
        else:
            params, indices = (
                [listed[i] for i in only.get(number, ())],
                [first + i for i in only.get(number, ())],
            )
        grads = list(map(grad_of, params))
        first += len(listed)
        kinds: list[Any] = [None if grad is None else p.dtype for p, grad in zip(params, grads, strict=True)]
        if spec.rule_type._asks_params:
            choices = [tuple(spec.rule_type.param_choices(param).items()) for param in params]
            kinds = [
                None if kind is None else (kind, choice) for kind, choice in zip(kinds, choices, strict=True)
            ]
        distinct = dict.fromkeys(kinds)
        for kind in [kind for kind in distinct if kind is not None]:
            rows = None if len(distinct) == 1 else [row for row, other in enumerate(kinds) if other == kind]
            state_spec, taken = (
                spec.state_spec(group, params[rows[0] if rows else 0]),
                steps_taken(group),
            )
            shared = optimizer.state, group, options, optimizer, spec.holders(optimizer, group)
            whole = GroupSlice(
                state_spec, state_spec.scalars(options), taken, params, grads, indices, *shared
            )
            slices.append(whole if rows is None else whole.only(rows))
    return slices


def missing_state(
    optimizer: Any, spec: OptimizerSpec, is_wanted: Callable[[Tensor], bool]
) -> list[tuple[Any, Tensor, State]]:
    """The arguments of `adopt` for each wanted parameter that has no state."""
    return [
        (optimizer.state, p, init_or_convert_state(spec.state_spec(group, p), spec.options(group), p, {}))
        for group in optimizer.param_groups
        for p in group["params"]
        if is_wanted(p) and not optimizer.state.get(p)
    ]
