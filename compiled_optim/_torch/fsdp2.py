"""FSDP2's parameter groups, and the unsharded gradients that they hold while gradient sync is off."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor


def _states() -> dict[Any, Any]:
    registry = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
    return {module: reference() for module, reference in registry.items()}


def _groups_of(state: Any) -> list[Any]:
    # torch 2.11 and older have one group for each module.
    groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    return list(filter(None, groups))


def all_groups() -> list[Any]:
    return list(dict.fromkeys(group for state in _states().values() for group in _groups_of(state)))


def groups_holding(params: Sequence[Tensor]) -> list[Any]:
    wanted = set(map(id, params))
    return [g for g in all_groups() if any(id(held.sharded_param) in wanted for held in g.fsdp_params)]


def innermost_modules(groups: Sequence[Any]) -> list[Any]:
    """The modules of these groups that contain no other sharded module."""
    modules, sharded = dict.fromkeys(module for group in groups for module in group.modules), _states()
    return [module for module in modules if sum(child in sharded for child in module.modules()) == 1]


def process_groups(group: Any) -> list[Any]:
    """The process groups over which a parameter group averages its gradients."""
    names = "shard_process_group", "replicate_process_group"
    return [getattr(group.mesh_info, name) for name in names if hasattr(group.mesh_info, name)]


@contextlib.contextmanager
def without_reducing(groups: Sequence[Any]) -> Iterator[None]:
    """A context with `set_requires_gradient_sync(False)`. It restores the user's setting on exit."""
    before = [(group.reduce_grads, group.all_reduce_grads) for group in groups]
    for group in groups:
        group.reduce_grads = group.all_reduce_grads = False
    try:
        yield
    finally:
        for group, flags in zip(groups, before, strict=True):
            group.reduce_grads, group.all_reduce_grads = flags


def unreduced_gradients(groups: Sequence[Any]) -> dict[Tensor, Tensor]:
    """Maps each sharded parameter to its unsharded gradient, if that has not been reduced yet."""
    found = {}
    for held in (held for group in groups for held in group.fsdp_params):
        grad = held.unsharded_accumulated_grad
        if grad is None and hasattr(held, "_unsharded_param"):
            grad = held._unsharded_param.grad
        if grad is not None:
            found[held.sharded_param] = grad
    return found


def replace_unreduced_gradients(groups: Sequence[Any], grads: dict[Tensor, Tensor]) -> None:
    for group, held in ((each, held) for each in groups for held in each.fsdp_params):
        if hasattr(held, "_unsharded_param"):
            held._unsharded_param.grad = None
        grad = grads.get(held.sharded_param)
        if not isinstance(getattr(type(held), "unsharded_accumulated_grad", None), property):
            held.unsharded_accumulated_grad = None if grad is None else grad.to(held.device, copy=True)
        elif grad is not None:  # In torch 2.16 the unsharded parameter holds the sum, so it has to exist.
            if not hasattr(held, "_unsharded_param"):
                for root in _roots(groups):
                    root._lazy_init()
                group.unshard()
                group.wait_for_unshard()
                group.reshard()
            held._unsharded_param.grad = grad.to(held.device, held.unsharded_grad_dtype, copy=True)


def reduce_gradients(groups: Sequence[Any]) -> None:
    """Reduce the unsharded gradients into the shards' `.grad`, as the end of a backward pass does."""
    for root in _roots(groups):
        root._lazy_init()  # With gradients from a checkpoint, no forward pass may have run yet.
        for group in (group for state in root._state_ctx.all_states for group in _groups_of(state)):
            if not all(hasattr(held, "_unsharded_param") for held in group.fsdp_params):
                group.unshard()
                group.wait_for_unshard()
        if hasattr(root._state_ctx, "manual_backward_finalization_active"):
            root._state_ctx.manual_backward_finalization_active = False  # In torch 2.16, backward sets it.
        root._root_post_backward_final_callback()


def _roots(groups: Sequence[Any]) -> list[Any]:
    states, roots, seen = _states(), [], set()
    for module, state in reversed(states.items()):  # A module is sharded after those inside it.
        if state not in seen and hasattr(state, "_state_ctx"):
            inside = {states[child] for child in module.modules() if child in states}
            seen |= inside
            if any(group in groups for child in inside for group in _groups_of(child)):
                roots.append(state)
    return roots


def abandon_iteration(modules: Iterable[Any]) -> None:
    """Reset FSDP2 after an error inside forward or backward. It does nothing before torch 2.13."""
    for module in modules:
        if hasattr(type(module), "reset_iter_state") and module._get_fsdp_state()._is_root:
            module.reset_iter_state()
