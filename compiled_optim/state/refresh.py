"""Brings a master up to date with its weight between steps, as the next step's kernel would."""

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
    """It writes in place, since a captured step or a framework may hold the state's tensors."""
    if not holds_master(state) or state[MASTER] is None:
        return
    weight, stored = local(param), local(state[MASTER])
    if stored.dtype in REMAINDER_DTYPES:
        # Beside another dtype, the weight has been cast, and the next step drops the remainder.
        if weight.dtype == torch.bfloat16:
            stored.copy_(masters.split(masters.joined(weight, stored))[1])
        return
    found, scale = found_format(MASTER, Format(), state)
    if not found.scaled:
        stored.copy_(masters.reconciled(stored.float(), weight))
        return
    values = masters.reconciled(decoded(found, stored, scale, torch.float32), weight)
    new, new_scale = encoded(found, values, scale)
    stored.copy_(new)
    if isinstance(state[scale_key(MASTER)], Tensor):
        state[scale_key(MASTER)].copy_(new_scale)
    else:
        state[scale_key(MASTER)] = new_scale
