"""Commits the finished part of a step in which one of torch's ops raised, such as for lack of memory."""

from torch import Tensor

from compiled_optim.state.shards import local
from compiled_optim.step.plan import Plan
from compiled_optim.step.selection import GroupSlice


def commit_updated(plan: Plan, slices: list[GroupSlice], addresses: set[int], error: Exception) -> None:
    """Commit the plan for its leftovers and the weights at `addresses` alone, and name those in the error."""
    parts = {param: part for part in slices for param in part.params}
    updated = {param for part, _ in plan.leftovers for param in part.params}
    updated |= {param for param in parts if param not in updated and local(param).data_ptr() in addresses}
    if not updated:
        return
    # Counts and scales advance for many parameters at once, so the others' are put back.
    states = [part.state.get(param, {}) for param, part in parts.items() if param not in updated]
    values = [value for state in states for value in state.values() if isinstance(value, Tensor)]
    numbers = [(value, value.clone()) for value in values if value.numel() == 1]
    plan.new_state = [(states, param, state) for states, param, state in plan.new_state if param in updated]
    plan.group_state = []
    plan.commit()
    for number, before in numbers:
        number.copy_(before)
    names = ", ".join(part.describe(param) for param, part in parts.items() if param in updated)
    error.args = (f"{error}\nThe step has updated only these, with their state and counts: {names}",)
