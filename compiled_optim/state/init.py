"""Makes a parameter's state, or converts existing state to the formats of its `StateSpec`."""

from typing import Any

import torch
from torch import Tensor

from compiled_optim.rules.rule import Group
from compiled_optim.state.conversion import decoded, decoded_blocks, encoded, encoded_blocks, zero_offsets
from compiled_optim.state.empty_master import master_entry
from compiled_optim.state.scalars import from_numpy
from compiled_optim.state.shards import is_sharded, local, spread_like
from compiled_optim.state.spec import StateSpec
from compiled_optim.state.validate import is_new
from compiled_optim.storage import masters
from compiled_optim.storage.formats import FP8, Format
from compiled_optim.storage.storage import EMA, MASTER, REMAINDER, REMAINDER_DTYPES, offsets_key, scale_key

State = dict[str, Any]


def init_or_convert_state(
    spec: StateSpec,
    options: Group,
    param: Tensor,
    state: State,
    make_master: bool = True,
    widen: bool = False,
) -> State:
    """Returns `state` itself if it fits the spec, and otherwise a new dict that does.

    The new dict reuses the tensors that fit, and any keys that are not the spec's.
    As in torch's fused Adam, `fused=True` lets an fp32 weight have bf16 state, unless `widen` is set.
    """
    storage, new = spec.storage, dict(state)
    fresh = is_new(spec, state)
    given = spec.rule.initial(options) if fresh else {}
    initial = {
        key: value(param.detach()) if callable(value) else from_numpy(value) for key, value in given.items()
    }
    copies = (MASTER, EMA) if EMA in storage.tracked else (MASTER,)
    keeps_bf16 = options.get("fused") and param.dtype == torch.float32 and not widen
    if spec.counted:
        new["step"] = _number(state.get("step"), float(not fresh), spec, options, param)
    for key in spec.rule.number_keys:
        new[key] = _number(state.get(key), initial.get(key, 0.0), spec, options, param)
    for key, fmt in zip(storage.keys, storage.formats, strict=True):
        if keeps_bf16 and fmt.dtype is None and is_bf16(state.get(key)):
            continue
        if key not in copies or make_master or state.get(key) is not None:
            first = param.detach() if key in copies and state.get(key) is None else initial.get(key)
            new[key], scale = _entry(key, fmt, param, state, first)
            if scale is not None:
                new[offsets_key(key) if fmt.blocked else scale_key(key)] = scale
    companions = [name(key) for key in (*spec.rule.state_keys, MASTER) for name in (scale_key, offsets_key)]
    for key in (MASTER, *companions):
        if key in new and key not in spec.keys:
            del new[key]
    if storage.master is None:
        new.update(master_entry(options, param, state))
    return state if same_entries(new, state) else new


def is_bf16(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bfloat16


def same_entries(new: State, old: State) -> bool:
    """Whether both dicts hold the same objects. Dynamo in torch 2.7 cannot trace `new is old`."""
    return len(new) == len(old) and all(value is old.get(key) for key, value in new.items())


def adopt(states: Any, param: Tensor, state: State) -> State:
    """Store `state` in `optimizer.state`. The dict there stays the same object: a framework may hold it."""
    if not state and param not in states:
        return state
    stored = states[param]
    if not same_entries(state, stored):
        stored.clear()
        stored.update(state)
    return stored


def found_format(key: str, fmt: Format, state: State) -> tuple[Format, Tensor | None]:
    """The format that `state[key]` is in now, and its scale. A scale beside a wider dtype is ignored."""
    dtype, scale = state[key].dtype, state.get(scale_key(key))
    if dtype in (torch.float16, FP8) and scale is not None:
        return Format(dtype, second_moment=fmt.second_moment), torch.as_tensor(scale).reshape(())
    return Format(), None


def _entry(key: str, fmt: Format, param: Tensor, state: State, initial: Any) -> tuple[Tensor, Tensor | None]:
    tensor, scale = state.get(key), state.get(scale_key(key))
    if tensor is not None and tensor.dtype in REMAINDER_DTYPES:
        if fmt == REMAINDER:
            return tensor if tensor.dtype == torch.int16 else tensor.to(torch.int16), None
        tensor = None  # It belongs to a weight of another dtype.
    if tensor is None:
        return _first_entry(fmt, param, param.detach() if key == MASTER else initial)

    if tensor.dtype == torch.int8:
        offsets = state[offsets_key(key)]
        if fmt.blocked:
            return tensor, offsets
        tensor = decoded_blocks(
            Format(torch.int8, second_moment=fmt.second_moment), tensor, offsets, torch.bfloat16
        )
    found, found_scale = found_format(key, fmt, state)
    dtype = fmt.dtype_for(param.dtype, torch.float32 if found.scaled else tensor.dtype)
    if tensor.dtype == dtype and found.scaled == fmt.scaled:
        return tensor, _scale(scale, param) if fmt.scaled else None
    values = decoded(found, tensor, found_scale, torch.float32) if found.scaled else tensor
    if fmt.blocked:
        return encoded_blocks(fmt, values)
    if fmt == REMAINDER:
        return spread_like(values, masters.remainder_beside_cast(local(values).float())), None
    return encoded(fmt, values, scale) if fmt.scaled else (values.to(dtype), None)


def _first_entry(fmt: Format, param: Tensor, value: Any) -> tuple[Tensor, Tensor | None]:
    dtype = fmt.dtype_for(param.dtype)
    if fmt.shape is not None:  # State with another shape is not sharded.
        tensor = torch.zeros(fmt.shape_for(param.shape), dtype=dtype, device=param.device)
        return tensor if value is None else tensor.add_(
            value.full_tensor() if is_sharded(value) else value
        ), None
    if value is None and fmt.blocked:
        return torch.zeros_like(param, dtype=dtype), zero_offsets(param)
    if value is None or fmt == REMAINDER:
        return torch.zeros_like(param, dtype=dtype), _scale(1.0, param) if fmt.scaled else None
    tensor = torch.empty_like(param, dtype=torch.float32 if fmt.scaled or fmt.blocked else dtype)
    if isinstance(value, Tensor) and value.dim():
        tensor.copy_(value)
    else:
        real = torch.view_as_real(local(tensor)) if tensor.is_complex() else local(tensor)
        real.copy_(local(value).reshape(())) if isinstance(value, Tensor) else real.fill_(value)
    if fmt.blocked:
        return encoded_blocks(fmt, tensor)
    return encoded(fmt, tensor) if fmt.scaled else (tensor, None)


def _number(found: Any, initial: Any, spec: StateSpec, options: Group, param: Tensor) -> Tensor:
    if isinstance(found, Tensor):
        return found
    fused = options.get("fused")
    dtype = torch.float64 if torch.get_default_dtype() == torch.float64 and not fused else torch.float32
    device = param.device if spec.counts_on_device(options) else "cpu"
    value = initial if found is None else found
    if isinstance(value, Tensor):
        return value.detach().reshape(()).to(device, dtype, copy=True)
    return torch.full((), value, dtype=dtype, device=device)


def _scale(scale: Any, param: Tensor) -> Tensor:
    if isinstance(scale, Tensor):
        fits = scale.dtype == torch.float32 and scale.device == param.device and not scale.dim()
        return scale if fits else scale.reshape(()).to(param.device, torch.float32)
    return torch.full((), scale, dtype=torch.float32, device=param.device)
