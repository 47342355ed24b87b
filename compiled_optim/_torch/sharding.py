"""Reads where FSDP and ZeroRedundancyOptimizer keep a parameter, from their private attributes."""

import contextlib
import gc
import sys
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Size, Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from compiled_optim._torch import fsdp2

# Maps an FSDP1 parameter to a weak reference to its handle, and its index in the flat parameter.
_handles = WeakIdKeyDictionary()
# Under hybrid sharding, each handle's group of replicas.
_replicas = WeakIdKeyDictionary()


class Flattened(NamedTuple):
    """How FSDP1 holds one parameter."""

    # The ranks that hold its other parts, and those that hold copies of this part. Either may be None.
    split: Any
    copied: Any
    # The original weight's name, the offset of this rank's first element, and the weight's size. None for a
    # flat parameter.
    original: tuple[str, int, int] | None
    # Whether tensor parallelism had already sharded it.
    was_cut: bool


def instances_of(*classes: type) -> list[Any]:
    """All live instances of these classes or their subclasses.

    It walks the heap, less what `gc.freeze` hid.
    """
    wanted, left = set(), list(classes)
    while left:
        wanted.add(cls := left.pop())
        left += cls.__subclasses__()
    return [found for found in gc.get_objects() if type(found) in wanted] if wanted else []


def is_flattened(param: Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False)


def flattened(param: Tensor) -> Flattened | None:
    """How FSDP1 holds this parameter, or None if its wrapper cannot be found."""
    handle, place = _handle_of(param)
    if handle is None:
        return None
    flat, is_split, original = handle.flat_param, handle.uses_sharded_strategy, None
    if place is not None:
        info = flat._shard_param_infos[place]
        start = info.intra_param_start_idx if info.in_shard else 0
        original = flat._fqns[place], start, flat._shapes[place].numel()
    was_cut = any(extension is not None for extension in flat._param_extensions)
    split, copied = (
        (handle.process_group, _replicas.get(handle)) if is_split else (None, handle.process_group)
    )
    return Flattened(split, copied, original, was_cut)


def _handle_of(param: Tensor) -> tuple[Any, int | None]:
    if param not in _handles:  # A parameter has no reference to its wrapper.
        for wrapper in instances_of(sys.modules["torch.distributed.fsdp"].FullyShardedDataParallel):
            if (handle := vars(wrapper).get("_handle")) is not None:
                _replicas[handle] = vars(wrapper).get("_inter_node_pg")
                for place, held in [(None, handle.flat_param), *enumerate(handle.flat_param._params or ())]:
                    _handles[held] = weakref.ref(handle), place
    reference, place = _handles.setdefault(param, (lambda: None, None))
    return reference(), place


def is_summoned(param: Tensor) -> bool:
    """Whether FSDP1 has put the whole weight in this parameter, inside `summon_full_params`."""
    handle = _handle_of(param)[0]
    return handle is not None and handle._training_state.name == "SUMMON_FULL_PARAMS"


def drop_gathered_weights(params: Iterable[Tensor]) -> None:
    """Free the whole weights that FSDP keeps from a forward pass, so that the next gathers them anew."""
    listed = {id(param): param for param in params}
    handles = [_handle_of(param)[0] for param in listed.values() if is_flattened(param)]
    for handle in dict.fromkeys(filter(None, handles)):
        has_run = hasattr(handle.flat_param, "_full_param_padded")  # The first forward pass makes it.
        if has_run and handle.uses_sharded_strategy and not handle.needs_unshard():
            handle.reshard(True)
            handle.post_reshard()
            handle._prefetched = False
    for group in fsdp2.groups_holding(list(listed.values())):
        group.wait_for_unshard()  # A prefetch may be under way.
        group.reshard()


def sharded_shapes() -> set[Size]:
    """The shapes of the parameters that FSDP has replaced."""
    shapes = {held.sharded_param.shape for group in fsdp2.all_groups() for held in group.fsdp_params}
    for wrapper in instances_of(sys.modules["torch.distributed.fsdp"].FullyShardedDataParallel):
        if (handle := vars(wrapper).get("_handle")) is not None and handle.flat_param._params is None:
            shapes.update(handle.flat_param._shapes)
    return shapes


def any_in_a_module(params: list[Tensor]) -> bool:
    wanted = set(map(id, params))
    held = (vars(module).get("_parameters", {}).values() for module in instances_of(nn.Module))
    return any(id(param) in wanted for listed in held for param in listed)


def broadcast_from_owners(zero_redundancy: Any) -> None:
    """Broadcast each parameter from the rank that updates it."""
    zero_redundancy._sync_params()


def group_named(name: Any) -> Any:
    """This process's group with that `group_name`, or None."""
    from torch.distributed.distributed_c10d import _resolve_process_group

    with contextlib.suppress(RuntimeError):
        return _resolve_process_group(name)
    return None
