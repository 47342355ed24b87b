"""Decodes state for a checkpoint, so that torch.optim can load it and it can be resharded."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim.optimizer import StateDict

from compiled_optim.state.conversion import decoded, decoded_blocks
from compiled_optim.state.empty_master import holds_master
from compiled_optim.state.init import State, found_format
from compiled_optim.state.shards import is_sharded
from compiled_optim.state.spec import StateSpec, spec_of
from compiled_optim.storage.formats import FP8, Format
from compiled_optim.storage.options import with_dtype_names
from compiled_optim.storage.storage import MASTER, offsets_key


def true_value(state_spec: StateSpec, state: State, key: str, in_fp32: bool) -> torch.Tensor:
    """The exact decoded value of `state[key]`. Remainders and unscaled tensors are not decoded."""
    found, scale = found_format(key, Format(second_moment=key in state_spec.rule.second_moments), state)
    tensor = state[key]
    if tensor.dtype == torch.int8:
        fmt = Format(torch.int8, second_moment=key in state_spec.rule.second_moments)
        return decoded_blocks(fmt, tensor, state[offsets_key(key)], torch.bfloat16)  # That holds it exactly.
    if found.scaled:
        # bf16 holds any fp8 value times a power of two, and its square.
        return decoded(
            found, tensor, scale, torch.bfloat16 if found.dtype == FP8 and not in_fp32 else torch.float32
        )
    return tensor.float() if in_fp32 and tensor.is_floating_point() else tensor


def _plain(value: Any) -> Any:
    """Convert the types of config libraries and numpy to Python's."""
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return (list if type(value) is list else tuple)(map(_plain, value))
    return _plain(value.tolist()) if type(value).__module__ == "numpy" else value


def unscale_checkpoint(optimizer: Any, checkpoint: StateDict) -> None:
    """A `state_dict` hook that replaces scaled and int8 state by its true values."""
    spec, states = spec_of(optimizer), checkpoint["state"]
    # Frameworks that are written for Transformer Engine expect its dtypes.
    is_sent = torch.distributed.is_available() and torch.distributed.is_initialized() and not spec.saves_fp32
    for group, saved in zip(optimizer.param_groups, checkpoint["param_groups"], strict=True):
        # torch's distributed checkpoints, and `weights_only=True`, take only plain values.
        saved.update({name: _plain(value) for name, value in with_dtype_names(saved).items()})
        for param, index in zip(group["params"], saved["params"], strict=True):
            state = optimizer.state.get(param)
            if not isinstance(state, dict) or not state:
                continue
            state_spec = spec.state_spec(group, param)
            if state_spec.storage.master is None and MASTER in state and not holds_master(state, param):
                state = states[index] = {key: value for key, value in state.items() if key != MASTER}
            present = [
                key for key in (*state_spec.rule.state_keys, MASTER) if torch.is_tensor(state.get(key))
            ]
            values = {key: true_value(state_spec, state, key, spec.saves_fp32) for key in present}
            if MASTER in values and values[MASTER].dtype == torch.int16 and (is_sent or is_sharded(param)):
                values[MASTER] = values[MASTER].int()  # gloo has no collectives for int16.
            if any(value is not state[key] for key, value in values.items()):
                offsets = set(map(offsets_key, present))  # They follow from the true values.
                states[index] = {
                    key: entry for key, entry in {**state, **values}.items() if key not in offsets
                }
