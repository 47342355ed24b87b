"""Lets `ema_weights` and schedule-free modes overwrite weights of which frameworks hold copies."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import sharding
from compiled_optim.frontends import owners, wrappers


def owner_among_ranks(optimizer: Any) -> Any:
    """The framework's object that holds this optimizer, or None."""
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    return owners.owner_of(optimizer, searches=True) if has_ranks else None


def require_model_weights(call: str, params: list[Tensor], owner: Any, advice: str = "") -> None:
    """Raise unless a write to `params` reaches the model. `call` names the method, for the message."""
    if owners.steps_copies(owner):
        raise RuntimeError(
            f"{call} cannot reach the model: {owners.name_of(owner)} gives the optimizer copies of its "
            f"weights{advice}"
        )
    for param in filter(sharding.is_flattened, params):
        if sharding.flattened(param) is None:
            raise RuntimeError(
                f"{call} cannot find the FullyShardedDataParallel that holds these weights, as after "
                "gc.freeze()"
            )
        if sharding.is_summoned(param):
            raise RuntimeError(f"Call {call}() first, and enter summon_full_params() after it")


@contextlib.contextmanager
def rewriting(params: list[Tensor], owner: Any) -> Iterator[None]:
    """A context for writing this rank's parts of the weights. On exit, all copies are brought up to date."""
    sharding.drop_gathered_weights(params)  # First, since FSDP1 may have put them in the parameters.
    yield
    torch.clear_autocast_cache()
    if wrappers.is_zero_redundancy(owner):
        sharding.broadcast_from_owners(owner)
