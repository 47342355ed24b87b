"""`load_state_dict` that checks everything first, and never rounds state to the weight's dtype."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from compiled_optim._torch.tracing import tree_map_only
from compiled_optim.rules.rule import Group
from compiled_optim.state.copying import clone_if_overwritten
from compiled_optim.state.init import State, init_or_convert_state, is_bf16
from compiled_optim.state.scalars import as_scalar
from compiled_optim.state.shards import is_sharded
from compiled_optim.state.signals import uninterrupted
from compiled_optim.state.spec import OptimizerSpec, StateSpec, spec_of
from compiled_optim.state.stock import stock_class
from compiled_optim.state.validate import describe, why_state_is_invalid
from compiled_optim.storage.options import CAUTIONS, DEFAULTS, with_dtypes
from compiled_optim.storage.storage import MASTER, REMAINDER, REMAINDER_DTYPES, scale_key


def load_checked(optimizer: Any, state_dict: StateDict, torch_load: Callable[[StateDict], None]) -> None:
    """Load a checkpoint. `torch_load` runs the hooks and restores the groups, but never sees the state."""
    if not isinstance(state_dict, dict):
        raise TypeError(f"Expected an optimizer's state_dict, but got {type(state_dict).__name__}")
    before = optimizer.param_groups, optimizer.state
    saved: list[StateDict] = []

    def set_aside(_: Any, checkpoint: StateDict) -> StateDict:
        if missing := [key for key in ("state", "param_groups") if key not in checkpoint]:
            raise ValueError(f"This is not an optimizer's state_dict: it has no {missing[0]!r}")
        saved.append(checkpoint)
        ids = {index for group in checkpoint["param_groups"] for index in group["params"]}
        return {**checkpoint, "state": {k: v for k, v in checkpoint["state"].items() if k not in ids}}

    def install(_: Any) -> None:
        _install(optimizer, saved[0], *before)
        uninterrupted(finish)

    def finish() -> None:
        _keep_addresses(optimizer, *before)
        saved.clear()

    try:
        with (
            optimizer.register_load_state_dict_pre_hook(set_aside),
            optimizer.register_load_state_dict_post_hook(install, prepend=True),
        ):
            torch_load(state_dict)
    finally:
        if saved:
            optimizer.param_groups, optimizer.state = before


@torch.no_grad()
def _install(optimizer: Any, checkpoint: StateDict, old_groups: list[Group], old_state: Any) -> None:
    spec, groups = spec_of(optimizer), optimizer.param_groups
    for index, (group, old, saved) in enumerate(
        zip(groups, old_groups, checkpoint["param_groups"], strict=True)
    ):
        if not group["params"]:  # A checkpoint that is keyed by parameter has no options for it.
            lost = old.keys() - saved.keys() - ({"step"} if spec.counts_in_groups else set())
            group.update({name: old[name] for name in lost})
        _restore_options(optimizer, spec, group, old, index)
        pairs = zip(group["params"], saved["params"], strict=True)
        states = {
            param: copy.copy(checkpoint["state"][key]) for param, key in pairs if key in checkpoint["state"]
        }
        dicts = [state for state in states.values() if isinstance(state, dict)]
        spec.load_counts(group, dicts)
        for param, state in states.items():
            try:
                optimizer.state[param] = _loaded(spec, group, param, state, old_state.get(param))
            except _StateError as invalid:
                error, cause = invalid.args
                raise error(f"The checkpoint does not fit {describe(groups, param)}: {cause}") from None


class _StateError(Exception):
    """Saved state does not fit. Its arguments are the type of error to raise, and the cause."""


def _restore_options(optimizer: Any, spec: OptimizerSpec, group: Group, old: Group, index: int) -> None:
    """Complete and check a loaded group. The optimizer's storage options win, and the checkpoint's others."""
    group.update(with_dtypes(group))
    # `ema_decay` is a hyperparameter, which a schedule may have changed, so the saved value wins.
    unchanged = [name for name in DEFAULTS if name != "ema_decay" or group.get(name) is None]
    group.update({name: old[name] for name in unchanged if old.get(name) is not None})
    group.update(
        {
            name: old[name]
            for name in (*CAUTIONS, "algorithm", "flatten", "split")
            if name in old.keys() - group.keys()
        }
    )
    if old.get("capturable"):
        group["capturable"] = True
    if stock_class(optimizer) is None:  # torch's classes fill in missing flags themselves.
        for name in optimizer.defaults.keys() & old.keys():
            group.setdefault(name, old[name])
    refusal = f"The checkpoint does not fit {type(optimizer).__name__}: group {index}"
    if not group.get("bias_correction", True) and "bias_correction" not in spec.options(group):
        raise ValueError(f"{refusal} has bias_correction=False. FusedAdam has that option")
    try:
        for name, value in (
            spec.state_spec(group, torch.empty(0, dtype=torch.float32)).scalars(spec.options(group)).items()
        ):
            as_scalar(name, value)
    except KeyError as error:
        raise ValueError(f"{refusal} has no {error}") from None
    except (TypeError, IndexError) as error:
        raise ValueError(f"{refusal}: {error}") from None


def _loaded(spec: OptimizerSpec, group: Group, param: Tensor, saved: Any, old: Any) -> State:
    state_spec, options = spec.state_spec(group, param), spec.options(group)
    if not isinstance(saved, dict):
        raise _StateError(ValueError, why_state_is_invalid(state_spec, param, saved))
    state = dict(saved)
    for key, fmt in zip(state_spec.storage.keys, state_spec.storage.formats, strict=True):
        if fmt.shape and is_sharded(state.get(key)):  # torch's Adafactor keeps a DTensor there.
            state[key] = state[key].full_tensor()
    _refuse_foreign_formats(state_spec, state)
    if problem := why_state_is_invalid(state_spec, param, state):
        raise _StateError(ValueError, problem)

    numbers_device = param.device if state_spec.counts_on_device(options) else "cpu"
    for key, value in state.items():
        if key in ("step", *state_spec.rule.number_keys) and isinstance(value, Tensor):
            state[key] = value.to(numbers_device, copy=True)
        else:
            state[key] = tree_map_only(Tensor, lambda tensor: tensor.to(param.device), value)
    for key in state_spec.storage.keys:
        if getattr(state.get(key), "dtype", None) == torch.float16:
            # torch.optim cast the true values to fp16 and kept a stale scale.
            state.pop(scale_key(key), None)
    if any(state.get(key) is not None for key in state_spec.keys):
        is_narrow = isinstance(old, dict) and any(map(is_bf16, old.values()))
        # A missing master or EMA is made at the next step, since the weights may be loaded after this.
        return init_or_convert_state(
            state_spec, options, param, state, make_master=False, widen=not is_narrow
        )
    shaped = [key for key, value in state.items() if isinstance(value, Tensor) and value.dim()]
    if shaped and state_spec.rule.state_keys:
        raise _StateError(ValueError, f"it has state {shaped[0]!r}, but no {state_spec.rule.state_keys[0]!r}")
    return state


def _refuse_foreign_formats(state_spec: StateSpec, state: State) -> None:
    dtypes = {key: value.dtype for key, value in state.items() if isinstance(value, Tensor)}
    if dtypes.get(MASTER) in REMAINDER_DTYPES and state_spec.storage.master != REMAINDER:
        cause = (
            'its master is a remainder, which needs store_param_remainders=True or master_weights="remainder"'
        )
        raise _StateError(NotImplementedError, f"{cause}, and bf16 weights")
    for key in (key for key in state_spec.storage.keys if dtypes.get(key) == torch.uint8):
        raise _StateError(RuntimeError, f"state {key!r} is legacy plain uint8, whose scale is unknown")


@torch.no_grad()
def _keep_addresses(optimizer: Any, old_groups: list[Group], old_state: Any) -> None:
    """Copy loaded values into a capturable group's old tensors, whose addresses a captured graph holds."""
    spec, pairs = spec_of(optimizer), []
    for group, old in zip(optimizer.param_groups, old_groups, strict=True):
        if spec.options(old).get("capturable"):
            params = [param for param in group["params"] if param in optimizer.state]
            pairs += [(group, old), *((optimizer.state[p], old_state.get(p, {})) for p in params)]
    if not pairs:
        return
    # The checkpoint may consist of the old tensors themselves, in any order.
    entries = [(new, key, old[key]) for new, old in pairs for key in old.keys() & new.keys()]
    targets = [old for new, key, old in entries if isinstance(old, Tensor) and old is not new[key]]
    loaded = [(state, key) for state in optimizer.state.values() if isinstance(state, dict) for key in state]
    loaded = [(state, key) for state, key in loaded if isinstance(state[key], Tensor)]
    for (state, key), safe in zip(
        loaded, clone_if_overwritten([s[k] for s, k in loaded], targets), strict=True
    ):
        state[key] = safe
    filled: dict[int, Tensor] = {}
    for new, key, old_value in entries:
        new[key] = _moved_into(old_value, new[key], filled)


def _moved_into(old: Any, new: Any, filled: dict[int, Tensor]) -> Any:
    if isinstance(old, tuple) and isinstance(new, tuple | list):
        return tuple(_moved_into(*pair, filled) for pair in zip(old, new, strict=False))
    if not isinstance(old, Tensor) or not isinstance(new, Tensor | int | float):
        return new
    if isinstance(new, Tensor):
        is_number = old.numel() == new.numel() == 1 and min(old.element_size(), new.element_size()) >= 4
        if not is_number and (old.shape, old.dtype) != (new.shape, new.dtype):
            return new
        new = new if old.shape == new.shape else new.reshape(old.shape)
    # Groups share the constructor's tensor lr, but a checkpoint may give each its own value.
    target = old.clone() if id(old) in filled else filled.setdefault(id(old), old)
    target.copy_(new) if isinstance(new, Tensor) else target.fill_(new)
    return old if target is not old and torch.equal(target, old) else target
