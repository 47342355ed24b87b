"""Reads DistributedDataParallel's private attributes, and runs its forward pass without its reducer."""

import contextlib
import functools
import gc
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from compiled_optim._torch.sharding import instances_of


def wrappers_of(params: Sequence[Tensor]) -> list[Any]:
    """The DDP wrappers around any of `params`, sorted so that all ranks agree. It walks the heap."""
    # `replicate` keeps one around a list of parameters, and calls its parts from hooks.
    return [ddp for ddp in _instances_holding(params) if not isinstance(ddp.module, nn.ParameterList)]


def replica_groups(params: Sequence[Tensor]) -> list[Any]:
    """The process groups over which DDP or `replicate` averages any of `params`. It walks the heap."""
    return [ddp.process_group for ddp in _instances_holding(params)]


def _instances_holding(params: Sequence[Tensor]) -> list[Any]:
    if not (dist.is_available() and dist.is_initialized()):
        return []
    gc.collect()  # Otherwise a dropped wrapper could be found on some ranks only.
    places, found = {id(param): place for place, param in enumerate(params)}, []
    for ddp in instances_of(DistributedDataParallel):
        held = [places[id(p)] for p in vars(ddp).get("_module_parameters", ()) if id(p) in places]
        if held and hasattr(ddp, "reducer"):
            found.append((min(held), ddp))
    return [ddp for _, ddp in sorted(found, key=lambda pair: pair[0])]


def replicate_groups(params: Sequence[Tensor]) -> list[Any]:
    """The process groups of `replicate` around any of these, even before a forward pass. It is slow."""
    cls = getattr(sys.modules.get("torch.distributed._composable.replicate"), "_ReplicateState", None)
    wanted, found = set(map(id, params)), []
    for state in instances_of(cls) if cls else ():
        module, options = state._init_args[0] if state._init_args else state.module, state._init_kwargs
        if wanted.isdisjoint(map(id, module.parameters())):
            continue
        if state.has_initialized:
            found.append(state._ddp.process_group)
        elif options.get("device_mesh") is not None:
            found.append(options["device_mesh"].get_group(0))
        else:
            found.append(options.get("process_group") or torch.distributed.group.WORLD)
    return found


def replicated_params(ddp: Any) -> list[Tensor]:
    return ddp._module_parameters


def is_joinable(ddp: Any) -> bool:
    """Whether it has been in a `join` context. torch never resets that."""
    return ddp._join_config.enable


def what_needs_reducer(ddp: Any) -> str | None:
    """The name of a feature in use that needs DDP's forward pass and reducer, or None."""
    features = {
        "a communication hook": ddp._get_ddp_logging_data().get("comm_hook") or hasattr(ddp, "buffer_hook"),
        "join": is_joinable(ddp),
        "mixed_precision": ddp.mixed_precision is not None,
        "delayed parameters": ddp._delay_all_reduce_params,
        "torch's Python reducer": getattr(ddp, "_use_python_reducer", False),
        "a changed forward": "forward" in vars(ddp)
        or type(ddp).forward is not DistributedDataParallel.forward,
    }
    return next((name for name, is_used in features.items() if is_used), None)


@contextlib.contextmanager
def without_reducer(ddp: Any) -> Iterator[None]:
    """A context in which the wrapper only broadcasts its buffers and calls its module."""
    if ddp.will_sync_module_buffers():
        ddp._sync_buffers()
    syncs, active = ddp.require_backward_grad_sync, DistributedDataParallel._active_ddp_module
    # Lightning runs a whole training step inside the wrapper, where Dynamo would cut a graph at each bucket.
    DistributedDataParallel._active_ddp_module = None
    device = torch.device(ddp.device_type, ddp.device_ids[0]) if ddp.device_ids else None
    ddp.forward = types.MethodType(_forward_on(device), ddp)
    try:
        with ddp.no_sync():  # For a caller that holds the wrapper's real `forward`.
            yield
    finally:
        del ddp.forward
        DistributedDataParallel._active_ddp_module = active
        ddp.require_forward_param_sync = syncs


@functools.cache
def _forward_on(device: torch.device | None) -> Any:
    def forward(ddp: Any, *args: Any, **kwargs: Any) -> Any:
        if device is not None:
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
        return ddp.module(*args, **kwargs)

    return forward


def run_reducer(ddp: Any) -> None:
    """All-reduce the gradients accumulated under `no_sync`, by running a backward pass of zeros."""
    used = [param for param in replicated_params(ddp) if param.requires_grad and param.grad is not None]
    with torch.enable_grad():
        ddp._pre_forward(None)
        zero = ddp._post_forward(sum(param.sum().real.float().cpu() * 0 for param in used))
    zero.backward()


def graph_all_reduce(values: Tensor, group_name: str) -> Tensor:
    """The sum over a group's ranks, as an op that can be traced."""
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_reduce(values, "sum", group_name))
