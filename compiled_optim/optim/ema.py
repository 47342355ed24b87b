"""Swaps the weights for their moving averages, and back, for everyone who holds a copy of them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import sharding
from compiled_optim.frontends import owners, wrappers
from compiled_optim.state.shards import local
from compiled_optim.step.stepper import stepper_of
from compiled_optim.storage.storage import EMA


@contextlib.contextmanager
def averaged_weights(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    groups = [group for group in optimizer.param_groups if group.get("ema_decay") is not None]
    if not groups:
        raise RuntimeError("ema_weights needs an optimizer that was given ema_decay")
    # Those without an average too: under FSDP, another rank may have one for its part.
    listed = [param for group in groups for param in group["params"]]
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    owner = owners.owner_of(optimizer, searches=True) if has_ranks else None
    _refuse_copies_out_of_reach(listed, owner)
    sharding.drop_gathered_weights(listed)  # First, since FSDP1 may have put them in the parameters.
    params = dict.fromkeys(param for param in listed if EMA in optimizer.state.get(param, ()))
    saved = [local(param).detach().clone() for param in params]
    stepper = stepper_of(optimizer)
    if not stepper.has_ema_weights:
        stepper.early_averages.restart()
    was_swapped, stepper.has_ema_weights = stepper.has_ema_weights, True
    try:
        for param in params:
            local(param).detach().copy_(local(optimizer.state[param][EMA]))
        _renew_copies(owner)
        yield
    finally:
        stepper.has_ema_weights = was_swapped
        sharding.drop_gathered_weights(listed)
        for param, weight in zip(params, saved, strict=True):
            local(param).detach().copy_(weight)
        _renew_copies(owner)


def _refuse_copies_out_of_reach(params: list[Tensor], owner: Any) -> None:
    if owners.steps_copies(owner):
        raise RuntimeError(
            f"ema_weights cannot reach the model: {owners.name_of(owner)} gives the optimizer copies of its "
            'weights. Their averages are in state["ema"]'
        )
    for param in filter(sharding.is_flattened, params):
        if sharding.flattened(param) is None:
            raise RuntimeError(
                "ema_weights cannot find the FullyShardedDataParallel that holds these weights, as after "
                "gc.freeze()"
            )
        if sharding.is_summoned(param):
            raise RuntimeError("Enter ema_weights() first, and summon_full_params() inside it")


def _renew_copies(owner: Any) -> None:
    torch.clear_autocast_cache()
    if wrappers.is_zero_redundancy(owner):
        sharding.broadcast_from_owners(owner)
