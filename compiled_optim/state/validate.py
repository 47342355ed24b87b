"""Checks a parameter's gradient and state, and says in words what is wrong."""

import numbers
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir.layout import repeats_elements
from compiled_optim.ir.whole_ops import block_count
from compiled_optim.rules.rule import Group
from compiled_optim.state.shards import is_sharded, local
from compiled_optim.state.spec import StateSpec
from compiled_optim.storage.formats import FP8
from compiled_optim.storage.storage import MASTER, REMAINDER_DTYPES, offsets_key, scale_key


def is_new(spec: StateSpec, state: dict[str, Any]) -> bool:
    """Whether the rule has yet to take its first step on this parameter."""
    rule = spec.rule
    count = ("step",) if rule.counts_steps else ()
    return all(state.get(key) is None for key in (*rule.state_keys, *rule.number_keys, *count))


def why_no_step(
    spec: StateSpec, options: Group, param: Tensor, grad: Tensor | None, state: Any
) -> str | None:
    if grad is not None:
        if grad.layout != torch.strided and (refusal := spec.rule.sparse_refusal(options)):
            return refusal
        if problem := _why_mismatched("the gradient", grad, param) or _why_misplaced(
            "the gradient", grad, param
        ):
            return problem
    if problem := why_state_is_invalid(spec, param, state):
        return problem
    storage = spec.storage
    shared = [key for key, fmt in zip(storage.keys, storage.formats, strict=True) if fmt.shape is None]
    placed = [*storage.keys, *[offsets_key(key) for key in storage.blocked]]  # A scale is moved if need be.
    present = [(key, state[key]) for key in placed if state.get(key) is not None]
    for key, tensor in [(None, param), *present]:
        name = "the parameter" if key is None else f"state {key!r}"
        if problem := _why_misplaced(name, tensor, param if key is None or key in shared else local(param)):
            return problem
        if tensor.layout == torch.strided and repeats_elements(local(tensor)):
            return f"{name} is an expanded tensor, whose elements share memory"
    return None


def why_state_is_invalid(spec: StateSpec, param: Tensor, state: Any) -> str | None:
    """Why the state cannot be used, even after a conversion, or None."""
    if not isinstance(state, dict):
        return f"its state is a {type(state).__name__}, not a dict"
    rule = spec.rule
    count = ("step",) if spec.counted and rule.needs_exact_count else ()
    for key in () if is_new(spec, state) else (*rule.state_keys, *rule.number_keys, *count):
        if state.get(key) is None:
            return f"state {key!r} is missing"
    formats = dict(zip(spec.storage.keys, spec.storage.formats, strict=True))
    number_keys = [*spec.number_keys, *[scale_key(key) for key in spec.storage.scaled]]
    for key in (key for key in (*formats, *number_keys) if state.get(key) is not None):
        value, name = state[key], f"state {key!r}"
        if key in number_keys:
            if isinstance(value, Tensor) and value.numel() != 1:
                return f"{name} has shape {tuple(value.shape)}, but must be one number"
            if not isinstance(value, (Tensor, numbers.Real)):
                return f"{name} is a {type(value).__name__}, not a number"
        elif not isinstance(value, Tensor):
            return f"{name} is a {type(value).__name__}, not a tensor"
        elif value.dtype == FP8 and state.get(scale_key(key)) is None:
            return f"{name} is fp8, but {scale_key(key)!r} is missing"
        elif formats[key].shape is not None:
            if tuple(value.shape) != (wanted := formats[key].shape_for(param.shape)):
                return f"{name} has shape {tuple(value.shape)}, but the parameter needs {wanted}"
        elif problem := _why_mismatched(
            name, value, param, REMAINDER_DTYPES if key == MASTER else (torch.int8,)
        ):
            return problem
        elif value.dtype == torch.int8 and not _are_offsets(state.get(offsets_key(key)), value):
            return f"{name} is int8, but {offsets_key(key)!r} is missing or does not fit it"
    return None


def _are_offsets(offsets: Any, stored: Tensor) -> bool:
    wanted = torch.int16, (block_count(local(stored).numel()),)
    return isinstance(offsets, Tensor) and (offsets.dtype, tuple(offsets.shape)) == wanted


def _why_mismatched(
    name: str, tensor: Tensor, param: Tensor, integers: tuple[torch.dtype, ...] = ()
) -> str | None:
    if tensor.shape != param.shape:
        return f"{name} has shape {tuple(tensor.shape)}, but the parameter has {tuple(param.shape)}"
    same_kind = (tensor.is_complex(), tensor.is_floating_point()) == (
        param.is_complex(),
        param.is_floating_point(),
    )
    if not same_kind and tensor.dtype not in integers:
        return f"{name} is {tensor.dtype}, but the parameter is {param.dtype}"
    return None


def _why_misplaced(name: str, tensor: Tensor, param: Tensor) -> str | None:
    if tensor.device != param.device:
        return f"{name} is on {tensor.device}, but the parameter is on {param.device}"
    if is_sharded(tensor) != is_sharded(param):
        return f"only one of {name} and the parameter is a DTensor"
    return None


def describe(groups: list[Group], param: Tensor) -> str:
    """Name a parameter for an error message."""
    number, index = next(
        (n, i) for n, g in enumerate(groups) for i, p in enumerate(g["params"]) if p is param
    )
    names = groups[number].get("param_names", ())
    return f"parameter {index}{f' ({names[index]!r})' if index < len(names) else ''} of group {number}"
