"""FusedAdam's count per group and its idle state, with two allowances for frameworks.

DeepSpeed's ZeRO lists one flat parameter at a time. A group is thus stepped several times in an iteration,
but a parameter only once, so each parameter then keeps a count.

torch's `get_state_dict` and torchtitan make state by a step with zero gradients at a learning rate of zero.
torchtitan then resets the counts, but only those of torch's Adam. So that step is not counted.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.dynamo import is_being_traced
from compiled_optim.frontends.peers import spread_of_shards
from compiled_optim.rules.rule import Group
from compiled_optim.state.bookkeeping import Bookkeeping, GradOf
from compiled_optim.state.groups import params_in, params_of
from compiled_optim.state.shards import local
from compiled_optim.state.spec import OptimizerSpec
from compiled_optim.step.emit import as_tensor
from compiled_optim.step.selection import missing_state


class FusedAdamBookkeeping(Bookkeeping):
    """Counts steps per group, even steps without gradients. A capturable count is a tensor."""

    def __init__(self, optimizer: Any, spec: OptimizerSpec) -> None:
        self._optimizer, self._spec = optimizer, spec
        groups, states = optimizer.param_groups, optimizer.state
        self._listed = sum([len(group["params"]) for group in groups])
        self._has_all_state = len(states) >= self._listed and all(states.values())
        # Set once a real update is certain: `step_in_backward` asks again after it has freed the gradients.
        self._is_real = False
        # Set when ZeRO lists one of several parameters: its group, the parameter, and its step count.
        self._turn: tuple[Group, Tensor, Any] | None = None
        for group in groups if self._listed == 1 else ():
            for param in group["params"]:
                has_state = _is_state(states.get(param))
                if len([state for state in states.values() if _is_state(state)]) > int(has_state):
                    taken = states[param].get("step", group.get("step", 0)) if has_state else 0
                    self._turn = group, param, taken

    def steps_taken(self, group: Group) -> Any:
        return group.get("step", 0) if self._turn is None else self._turn[2]

    def idle_state(self, grad_of: GradOf, is_steady: bool = False) -> list[Any]:
        if is_steady and self._has_all_state and len(self._optimizer.state) == self._listed:
            return []
        return missing_state(self._optimizer, self._spec, lambda param: grad_of(param) is None)

    def count(self, skip: Tensor | None) -> None:
        if self._turn is not None:
            return self._count_turn(*self._turn, skip)
        optimizer = self._optimizer
        for state in optimizer.state.values() if _have_counts(optimizer.state) else ():
            if _is_state(state) and "step" in state:
                del state["step"]
        for group in optimizer.param_groups:
            _advance(group, skip)
            if group["params"]:
                optimizer._counted_group = group

    def _count_turn(self, group: Group, param: Tensor, taken: Any, skip: Tensor | None) -> None:
        optimizer, states = self._optimizer, self._optimizer.state
        if not _have_counts(states):
            # The others have shared a count so far. ZeRO-2 hides their group while this one steps.
            theirs = group if optimizer._counted_group is None else optimizer._counted_group
            for state in states.values():
                if _is_state(state):
                    state["step"] = _copy_of(theirs.get("step", 0))
        count = group.get("step", 0)
        if not isinstance(count, Tensor):
            group["step"] = int(taken)
        elif isinstance(taken, Tensor):
            count.copy_(taken)
        else:
            count.fill_(taken)
        _advance(group, skip)
        if _is_state(states.get(param)):
            states[param]["step"] = _copy_of(group["step"])

    def only_makes_state(self, has_blank_state: bool = False) -> bool:
        groups = self._optimizer.param_groups
        self._is_real = (
            self._is_real
            or (self._has_all_state and not has_blank_state)
            or is_being_traced()
            or not self._lrs_are_on_host()
            or any(group["lr"] != 0 for group in groups)
            or (has_blank_state and any(self.steps_taken(group) != 0 for group in groups))
            or self._is_real_on_any_rank(has_blank_state)
        )
        return not self._is_real

    def _is_real_on_any_rank(self, has_blank_state: bool) -> bool:
        groups = self._optimizer.param_groups
        is_real = not self._are_new_parameters(has_blank_state) or any(
            local(grad).any() for grad in self._spec.grads(groups)
        )
        spread = spread_of_shards(params_in(groups))
        return bool(spread.flag(torch.tensor(float(is_real), device="cpu")))

    def only_makes_state_flag(self, norm: Callable[[list[Tensor]], Tensor]) -> Tensor | None:
        if (
            self._is_real
            or self._has_all_state
            or not (self._lrs_are_on_host() and self._are_new_parameters())
        ):
            return None
        groups = self._optimizer.param_groups
        flag = torch.stack([as_tensor(group["lr"]) == 0 for group in groups]).all()
        return flag & (norm(self._spec.grads(groups)) == 0)

    def _lrs_are_on_host(self) -> bool:
        """Whether every lr can be read for free. Reading one from a device would stall the step."""
        rates = [group["lr"] for group in self._optimizer.param_groups]
        return all(not isinstance(lr, Tensor) or lr.device.type == "cpu" for lr in rates)

    def _are_new_parameters(self, has_blank_state: bool = False) -> bool:
        params = params_of(self._optimizer)
        # A real warm-up may start with zero gradients on one rank's slice of a flat buffer.
        if not all(isinstance(param, torch.nn.Parameter) for param in params):
            return False
        stepped = [param for param in params if self._spec.grad(param) is not None]
        return has_blank_state or not any(_is_state(self._optimizer.state.get(param)) for param in stepped)


def _advance(group: Group, skip: Tensor | None) -> None:
    count = group.get("step", 0)
    if isinstance(count, Tensor):
        count.add_(1 if skip is None else (1 - skip).to(count))
    else:
        group["step"] = count + (1 if skip is None else 1 - int(skip))


def _have_counts(states: Any) -> bool:
    """Whether the states have per-parameter counts. All get them at once, so the first decides."""
    for state in states.values():
        if _is_state(state):
            return "step" in state
    return False


def _copy_of(count: Any) -> Any:
    return count.clone() if isinstance(count, Tensor) else count


def _is_state(state: Any) -> bool:
    return isinstance(state, dict) and len(state) > 0
