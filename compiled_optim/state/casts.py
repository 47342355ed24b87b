"""Remembers which weights have been bf16.

If one is wider now, the model was cast, so its state is widened.
"""

import weakref
from typing import Any

import torch

from compiled_optim._torch.dynamo import run_while_tracing

# For each optimizer, the places of the weights that have been bf16 since its state was last loaded.
_bf16: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


def note_loaded(optimizer: Any) -> None:
    params = [param for group in optimizer.param_groups for param in group.get("params", ())]
    _bf16[optimizer] = {index for index, param in enumerate(params) if param.dtype == torch.bfloat16}


@run_while_tracing
def has_been_bf16(optimizer: Any, index: int, dtype: torch.dtype) -> bool:
    """Record the current dtype of the weight at `index`, and return whether it is or was bf16."""
    places = _bf16.setdefault(optimizer, set())
    if dtype == torch.bfloat16:
        places.add(index)
    return index in places
