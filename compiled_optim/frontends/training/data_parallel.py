"""The DistributedDataParallel wrappers and FSDP2 modules around a training step's parameters.

A wrapper's reducer waits for gradients in autograd, where one graph never puts them. So on every rung the
wrapper is bypassed, and the gradients are averaged over its group in the same buckets.
FSDP2 keeps its hooks.
"""

import contextlib
import math
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from compiled_optim._torch import ddp, fsdp2
from compiled_optim._torch.sharding import flattened, is_flattened
from compiled_optim.frontends.training.buckets import Exchange, average, in_buckets
from compiled_optim.state.collectives import all_gather, all_reduce
from compiled_optim.state.shards import is_sharded

# What a rank that runs a batch sends where one that flushes sends its number of calls.
_IN_CALL = -1


class DataParallel:
    """Finds the wrappers around `params`.

    That needs no communication, but walks the heap if there are ranks.
    """

    def __init__(self, params: list[Tensor]) -> None:
        self._params = params
        has_ranks = dist.is_available() and dist.is_initialized()
        found = ddp.wrappers_of(params) if has_ranks else []
        self._wrappers = list(map(weakref.ref, found))
        self.shard_groups = fsdp2.groups_holding(params) if has_ranks else []
        self._replicate_groups = ddp.replicate_groups(params) if has_ranks else []
        self.blocks = fsdp2.innermost_modules(self.shard_groups)
        self.rank = f"rank {dist.get_rank()} of {dist.get_world_size()}" if has_ranks else "rank 0 of 1"
        held = [param for wrapper in found for param in ddp.replicated_params(wrapper)]
        self.replicated = set(held)
        modules = [module for wrapper in found for module in wrapper.modules()]
        self._reduces_in_every_call = bool(self._replicate_groups) or any(map(is_flattened, params))
        self._has_sync_norm = any(isinstance(module, nn.SyncBatchNorm) for module in modules)
        features = {
            "a parameter in two wrappers": len(held) != len(self.replicated),
            "tensor parallelism": any(map(is_sharded, params)),
            "sparse gradients": any(
                isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse for m in modules
            ),
        }
        self._static_need = next((name for name, is_used in features.items() if is_used), None)
        # The wrappers that the running call bypasses, and whose gradients it has to average.
        self._averaged: list[Any] = []
        self.why_reducer: str | None = None

    @property
    def wrappers(self) -> list[Any]:
        return [wrapper for reference in self._wrappers if (wrapper := reference()) is not None]

    @property
    def exists(self) -> bool:
        return bool(self.shard_groups or self.wrappers)

    def is_for(self, params: list[Tensor]) -> bool:
        return len(params) == len(self._params) and all(map(lambda a, b: a is b, params, self._params))

    @contextlib.contextmanager
    def calling(self, defers: bool) -> Iterator[None]:
        """The context of one call. If it `defers`, its gradients stay on this rank."""
        wrappers, need = self.wrappers, self._what_needs_reducer()
        self.why_reducer = need and f"DistributedDataParallel with {need} needs its own reducer"
        with contextlib.ExitStack() as stack:
            if defers:
                stack.enter_context(fsdp2.without_reducing(self.shard_groups))
                for wrapper in wrappers:
                    stack.enter_context(wrapper.no_sync())
            if not need:
                self._averaged = [w for w in wrappers if w.require_backward_grad_sync]
                stack.callback(self._averaged.clear)
                for wrapper in wrappers:
                    stack.enter_context(ddp.without_reducer(wrapper))
            yield

    def _what_needs_reducer(self) -> str | None:
        needs = (self._static_need or ddp.what_needs_reducer(wrapper) for wrapper in self.wrappers)
        return next(filter(None, needs), None)

    @property
    def groups(self) -> list[Any]:
        """The process groups over which the running call has to average."""
        return list(dict.fromkeys(wrapper.process_group for wrapper in self._averaged))

    def average(self) -> None:
        """Average the gradients of the bypassed wrappers, after the running call's backward pass."""
        for wrapper in self._averaged:
            _average(wrapper)

    def reduce_deferred(self) -> None:
        """Send what earlier calls have kept on this rank."""
        for wrapper in self.wrappers:
            ddp.run_reducer(wrapper) if self._what_needs_reducer() else _average(wrapper)
            wrapper.require_forward_param_sync = True
        fsdp2.reduce_gradients(self.shard_groups)

    def exchange(self, place_of: Callable[[Tensor], int | None]) -> tuple[Exchange | None, int]:
        """A graph's all-reduces, and a number that is equal on ranks whose graphs have the same.

        `place_of` finds a weight among the graph's inputs, or gives None if it has no gradient.
        """
        buckets, marks = [], []
        for wrapper in self._averaged:
            places = {param: place_of(param) for param in ddp.replicated_params(wrapper)}
            marks += [place is None for place in places.values()]
            used = [param for param, place in places.items() if place is not None]
            buckets += [
                tuple(map(places.get, bucket)) for bucket in in_buckets(used, wrapper.bucket_bytes_cap)
            ]
        groups: Any = self.groups
        exchange = Exchange(groups[0].group_name, groups[0].size(), tuple(buckets)) if groups else None  # type: ignore[arg-type]
        return exchange, 1 + (zlib.crc32(bytes(marks)) >> 2)

    def all_have(self, mark: int) -> bool:
        """Whether every rank gives this number. It is read back from the device."""
        if not self.groups:
            return True
        largest = torch.tensor([mark, -mark], dtype=torch.int32, device="cpu")
        for group in self.groups:
            all_reduce(largest, "max", group)
        return largest.tolist() == [mark, -mark]

    def sends_gradients(self, defers: bool) -> bool:
        return not defers or self._reduces_in_every_call

    def announce_call(self, defers: bool, is_first: bool) -> None:
        """Before a call of an accumulation sends anything, make sure that no rank is in `flush`."""
        wrappers = self.wrappers
        reduces = self.sends_gradients(defers) and any(w.require_backward_grad_sync for w in wrappers)
        # FSDP2 gathers weights. DDP broadcasts buffers, and its reducer the order of its buckets.
        forward_sends = self.shard_groups or self._has_sync_norm or (is_first and self._what_needs_reducer())
        broadcasts = any(wrapper.will_sync_module_buffers() for wrapper in wrappers)
        if reduces or self._reduces_in_every_call or forward_sends or broadcasts:
            self._meet(_IN_CALL)

    def announce_flush(self, calls: int) -> float:
        """The mean of the ranks' numbers of calls. Calls that send nothing can differ in number unnoticed."""
        counts = self._meet(calls)
        if any(counts) and not all(counts):
            raise RuntimeError(
                f"flush() needs a call on every rank or on none, but since the last update they have made "
                f"{counts}. Give all ranks the same number of batches"
            )
        return sum(counts) / len(counts)

    def _meet(self, value: int) -> list[int]:
        """Every rank's value. A call and a flush start with this one collective, so neither can hang."""
        # Ranks that have joined would not answer.
        if any(map(ddp.is_joinable, self.wrappers)) or not (groups := self._data_groups()):
            return [value]
        gathered = torch.tensor([value], dtype=torch.int32, device="cpu")
        for group in groups:
            gathered = all_gather(gathered, group)
        values = gathered.flatten().tolist()
        if 0 < (calling := values.count(_IN_CALL)) < len(values):
            raise RuntimeError(
                f"{len(values) - calling} of {len(values)} ranks called flush() while others began a batch. "
                "It has not run, and the sums are kept. Give all ranks the same number of batches"
            )
        return values

    def mean(self, weight: Tensor) -> Tensor:
        """The mean of `value` over the ranks whose gradients are averaged."""
        for group in self._groups_for_weights():
            all_reduce(weight := weight / group.size(), "sum", group)
        return weight

    def largest(self, weight: Tensor, device: torch.device) -> Tensor:
        """If there are ranks, the result is on `device`, so that the host need not wait for it."""
        for group in self._groups_for_weights():
            all_reduce(weight := weight.to(device, copy=True), "max", group)
        return weight

    def _groups_for_weights(self) -> list[Any]:
        if any(map(ddp.is_joinable, self.wrappers)):
            raise ValueError("weight= needs every rank's total, which ranks that have joined cannot give")
        return self._data_groups()

    def _data_groups(self) -> list[Any]:
        """The groups that together span the ranks whose gradients are averaged."""
        choices = [[wrapper.process_group] for wrapper in self.wrappers]
        choices += [[group] for group in self._replicate_groups]
        choices += map(fsdp2.process_groups, self.shard_groups)
        if is_flattened(self._params[0]) and (held := flattened(self._params[0])) is not None:
            choices.append([group for group in (held.split, held.copied) if group is not None])
        # Experts span fewer ranks than the data does.
        return max(choices, key=lambda groups: math.prod(g.size() for g in groups), default=[])


def _average(wrapper: Any) -> None:
    params = [
        param for param in ddp.replicated_params(wrapper) if param.requires_grad or param.grad is not None
    ]
    for bucket in in_buckets(params, wrapper.bucket_bytes_cap):
        average(bucket, wrapper.process_group)
