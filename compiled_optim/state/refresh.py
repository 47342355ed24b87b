"""Reads and writes a weight together with its master between steps, as a step's kernel would."""

from typing import Any

import torch
from torch import Tensor

from compiled_optim.state.conversion import decoded, encoded
from compiled_optim.state.empty_master import holds_master
from compiled_optim.state.init import State, found_format
from compiled_optim.state.shards import local
from compiled_optim.storage import masters
from compiled_optim.storage.formats import Format
from compiled_optim.storage.storage import MASTER, REMAINDER_DTYPES, scale_key


@torch.no_grad()
def refresh_master(param: Tensor, state: State) -> None:
    """Bring the master up to date with a weight that may have been written."""
    if _has_master(param, state):
        _write_master(state, *_encoded(param, state, read_weight(param, state))[1:])


def read_weight(param: Tensor, state: State) -> Tensor:
    """A copy of this rank's part of the weight, with its master's precision, in at least fp32."""
    weight = local(param).detach()
    if not _has_master(param, state):
        return weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)
    return _decoded(weight, local(state[MASTER]), found_format(MASTER, Format(), state)[1])


def write_weight(param: Tensor, state: State, values: Tensor) -> None:
    """The inverse of `read_weight`. It allocates all that it needs before it writes."""
    weight, master, scale = _encoded(param, state, values)
    local(param).detach().copy_(weight)
    if master is not None:
        _write_master(state, master, scale)


def round_trip(param: Tensor, state: State, values: Tensor) -> Tensor:
    """What `read_weight` would return after `write_weight` of these values."""
    weight, master, scale = _encoded(param, state, values)
    return weight.to(values.dtype) if master is None else _decoded(weight, master, scale)


def _has_master(param: Tensor, state: State) -> bool:
    """Whether the state has a usable master. A remainder is stale once its weight is no longer bf16."""
    if not holds_master(state, param) or state[MASTER] is None:
        return False
    return param.dtype == torch.bfloat16 or state[MASTER].dtype not in REMAINDER_DTYPES


def _decoded(weight: Tensor, master: Tensor, scale: Tensor | None) -> Tensor:
    if master.dtype in REMAINDER_DTYPES:
        return masters.joined(weight, master)
    values = master.float() if scale is None else decoded(Format(master.dtype), master, scale, torch.float32)
    return masters.reconciled(values, weight)


def _encoded(param: Tensor, state: State, values: Tensor) -> tuple[Tensor, Any, Any]:
    """Encode `values` as (weight, master, master's scale), with None for those that do not exist."""
    if not _has_master(param, state):
        return values.to(param.dtype), None, None
    if state[MASTER].dtype in REMAINDER_DTYPES:
        return *masters.split(values), None
    found, scale = found_format(MASTER, Format(), state)
    if not found.scaled:
        return values.to(param.dtype), values, None
    master, scale = encoded(found, values, scale)
    return decoded(found, master, scale, param.dtype), master, scale


def _write_master(state: State, master: Tensor, scale: Tensor | None) -> None:
    """In place, since a captured step or a framework may hold the state's tensors."""
    local(state[MASTER]).copy_(master)
    if scale is not None and isinstance(state[scale_key(MASTER)], Tensor):
        state[scale_key(MASTER)].copy_(scale)
    elif scale is not None:
        state[scale_key(MASTER)] = scale
