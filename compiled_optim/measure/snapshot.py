"""Saves on the host all that training changes in a user's model, so that it can be restored.

A training function is opaque. Its modules, and any other tensor or generator that it changes, are found by
watching one call.
"""

import contextlib
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import Self

from compiled_optim._torch import fsdp2, sharding
from compiled_optim._torch.modules import attribute_restorer
from compiled_optim._torch.op_watch import OpWatch
from compiled_optim._torch.tensors import has_memory, has_storage
from compiled_optim.measure.agreement import on_host
from compiled_optim.state.shards import local
from compiled_optim.state.signals import uninterrupted


class Snapshot:
    """A context that restores everything on exit, also after an error."""

    def __init__(self, params: list[Tensor], holders: list[nn.Module]) -> None:
        """`holders` are the modules that contain `params`.

        A forward hook would miss one that is not called.
        """
        sharding.drop_gathered_weights(params)
        self.params, self.weights = params, on_host(params)
        self.modules: dict[int, nn.Module] = {}
        # From `watching`: the largest eps of any dtype in the call, and whether it has a collective.
        self.rounding, self.communicates = 0.0, False
        self._seen: dict[int, Tensor] = {id(param): param for param in params}
        self._grads: dict[Tensor, tuple[Tensor | None, Tensor | None]] = {}
        self._undo: list[Callable[[], object]] = []
        self._reseed: list[Callable[[], object]] = []
        for param in params:
            self._keep_gradient(param)
        self._keep_global_generators(params[0].device)
        for module in holders:
            self._keep_modules(module)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        uninterrupted(self._restore)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """A context that saves whatever an eager forward pass inside it is about to change."""
        fresh: weakref.WeakSet[Any] = weakref.WeakSet()

        def before(namespace: str, arguments: list[Any], written: list[Tensor]) -> None:
            self.communicates |= "c10d" in namespace
            for value in arguments:
                if isinstance(value, torch.Generator):
                    self._keep_generator(value.get_state, value.set_state)
                elif isinstance(value, Tensor) and value.is_floating_point():
                    self.rounding = max(self.rounding, torch.finfo(value.dtype).eps)
                    if value.is_leaf and value.requires_grad and id(value) not in self._seen:
                        self._keep_gradient(value)
                        value.grad = None
            for tensor in written:
                if _is_allocated(tensor) and local(tensor).untyped_storage() not in fresh:
                    self._keep_value(tensor)

        def after(results: list[Tensor]) -> None:
            fresh.update(local(tensor).untyped_storage() for tensor in filter(_is_allocated, results))

        self.rewind()
        hook = register_module_forward_pre_hook(lambda module, _: self._keep_modules(module))
        with hook, OpWatch(before, after):
            yield

    def restore_weights(self) -> None:
        sharding.drop_gathered_weights(self.params)
        for param, weight in zip(self.params, self.weights, strict=True):
            local(param).detach().copy_(weight)
        torch.clear_autocast_cache()

    def rewind(self, generators: bool = True) -> None:
        """Restore everything for another run, and clear the gradients."""
        self.restore_weights()
        # In reverse, so that the earliest saved value wins.
        for undo in reversed([*self._undo, *(self._reseed if generators else ())]):
            undo()
        for tensor in self._grads:
            tensor.grad = None

    def _restore(self) -> None:
        fsdp2.abandon_iteration(self.modules.values())
        self.rewind()
        for tensor, (grad, value) in self._grads.items():
            if grad is not None and value is not None:
                local(grad).detach().copy_(value)
                tensor.grad = grad

    def _keep_gradient(self, tensor: Tensor) -> None:
        """Save a tensor's `.grad`, and its value too, since DDP may have made it a view of a bucket."""
        if tensor not in self._grads:
            self._grads[tensor] = tensor.grad, None if tensor.grad is None else on_host([tensor.grad])[0]

    def _keep_value(self, tensor: Tensor) -> None:
        if id(tensor) in self._seen or not _is_allocated(tensor):
            return
        self._seen[id(tensor)], part = tensor, local(tensor).detach()
        is_expanded = any(
            size > 1 and not stride for size, stride in zip(part.shape, part.stride(), strict=True)
        )
        if not (is_expanded or part.is_inference()):  # Nothing can write those.
            (value,) = on_host([part])
            # FSDP frees the memory into which it gathers.
            self._undo.append(lambda: part.copy_(value) if _is_allocated(part) else None)

    def _keep_modules(self, root: nn.Module) -> None:
        if id(root) in self.modules:
            return
        for module in [module for module in root.modules() if id(module) not in self.modules]:
            self.modules[id(module)] = module
            for buffer in module.buffers(recurse=False):
                self._keep_value(buffer)
            if not isinstance(module, DistributedDataParallel):  # Its attributes follow its reducer.
                self._undo.append(attribute_restorer(module))

    def _keep_global_generators(self, device: torch.device) -> None:
        self._keep_generator(torch.get_rng_state, torch.set_rng_state)
        self._keep_generator(random.getstate, random.setstate)
        if device.type != "cpu":
            module = torch.get_device_module(device)
            self._keep_generator(
                lambda: module.get_rng_state(device), lambda s: module.set_rng_state(s, device)
            )
        if (numpy := sys.modules.get("numpy")) is not None:
            self._keep_generator(numpy.random.get_state, numpy.random.set_state)

    def _keep_generator(self, get_state: Callable[[], Any], set_state: Callable[[Any], object]) -> None:
        state = get_state()
        self._reseed.append(lambda: set_state(state))


def _is_allocated(tensor: Tensor) -> bool:
    part = local(tensor)
    is_real = has_storage(part) and has_memory(part) and not part.is_meta
    return is_real and part.untyped_storage().nbytes() > 0
