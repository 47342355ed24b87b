"""Swaps the weights for their moving averages, and back."""

import contextlib
from collections.abc import Iterator

import torch

from compiled_optim.optim.rewriting import owner_among_ranks, require_model_weights, rewriting
from compiled_optim.state.groups import params_in
from compiled_optim.state.shards import local
from compiled_optim.step.stepper import stepper_of
from compiled_optim.storage.storage import EMA


@contextlib.contextmanager
def averaged_weights(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    groups = [group for group in optimizer.param_groups if group.get("ema_decay") is not None]
    if not groups:
        raise RuntimeError("ema_weights needs an optimizer that was given ema_decay")
    # Include parameters without an average: under FSDP, another rank may have one for its shard.
    listed = params_in(groups)
    owner = owner_among_ranks(optimizer)
    require_model_weights("ema_weights", listed, owner, '. Their averages are in state["ema"]')
    stepper, saved = stepper_of(optimizer), {}
    was_swapped = stepper.has_ema_weights
    try:
        with rewriting(listed, owner):
            params = [param for param in listed if EMA in optimizer.state.get(param, ())]
            saved = {param: local(param).detach().clone() for param in params}
            if not was_swapped:
                stepper.early_averages.restart()
            stepper.has_ema_weights = True
            for param in saved:
                local(param).detach().copy_(local(optimizer.state[param][EMA]))
        yield
    finally:
        stepper.has_ema_weights = was_swapped
        with rewriting(listed, owner):
            for param, weight in saved.items():
                local(param).detach().copy_(weight)
