"""Fake tensors, `make_fx`, and the ops and modes that appear in a traced graph."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch._C import _autograd as autograd_functions
from torch._C import _DisableAutocast as no_autocast
from torch._C import _is_any_autocast_enabled as is_any_autocast_enabled
from torch._C import _set_grad_enabled as set_grad_enabled
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, detect_fake_mode
from torch._guards import tracing as tracing_context
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.amp.autocast_mode import _enter_autocast as enter_autocast
from torch.amp.autocast_mode import _exit_autocast as exit_autocast
from torch.autograd.grad_mode import _enter_inference_mode as enter_inference_mode
from torch.autograd.grad_mode import _exit_inference_mode as exit_inference_mode
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

_NO_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """A context for our traces, free of the caller's default device, modes, autocast and compiler."""
    with (
        compile_lock,  # Tracing patches globals, so only one thread may trace, Dynamo included.
        # Inside an op's body, the dispatch keys that tracing needs may be switched off.
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), _NO_KEYS),
        tracing_context(None),
        _disable_current_modes(),
        # Inside a custom op, the dispatcher may have switched off the keys that functionalisation needs.
        torch._C._ForceDispatchKeyGuard(*_default_dispatch_keys()),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.device("cpu"),
    ):
        yield


@functools.cache
def _default_dispatch_keys() -> tuple[Any, Any]:
    """The dispatch keys that a new thread includes, and those that it excludes, such as autocast's."""
    readers = torch._C._dispatch_tls_local_include_set, torch._C._dispatch_tls_local_exclude_set
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(readers[0]).result(), pool.submit(readers[1]).result()


def fakes_of(inputs: Sequence[Any], is_static: bool) -> list[Any]:
    """Fake tensors for a graph's inputs. Unless `is_static`, they belong to Dynamo's current trace."""
    context: Any = None if is_static else TracingContext.get()
    mode = FakeTensorMode(allow_non_fake_inputs=True) if is_static else context.fake_mode

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        symbols = None if is_static else context.tensor_to_context.get(tensor)
        if symbols is None:
            return mode.from_tensor(tensor, static_shapes=True)
        return mode.from_tensor(tensor, symbolic_context=symbols, source=symbols.tensor_source)

    return tree_map_only(torch.Tensor, fake, list(inputs))


@contextlib.contextmanager
def on_fakes(fakes: Sequence[Any]) -> Iterator[None]:
    """A context in which ops run on these tensors as they do under AOTAutograd, with its Python kernels."""
    with compile_lock, detect_fake_mode(fakes) or FakeTensorMode(), enable_python_dispatcher():
        yield


def trace_with_autograd(function: Callable[..., Any], fakes: Sequence[Any]) -> GraphModule:
    with on_fakes(fakes):
        return make_fx(function)(*fakes)


@contextlib.contextmanager
def replaced_in_traces(kernels: dict[Any, Callable[..., Any]], device_types: Iterable[str]) -> Iterator[None]:
    """Replace ops before autograd, for tracers only. A kernel declines by returning `NotImplemented`."""

    def dispatch(op: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
        result = kernels[op](*args, **kwargs)
        return op._op_dk(key, *args, **kwargs) if result is NotImplemented else result

    names = map(torch._C._dispatch_key_for_device, device_types)
    keys = [getattr(torch._C.DispatchKey, f"Autograd{name}") for name in names]
    with compile_lock:
        before = {op: dict(op.py_kernels) for op in kernels}
        try:
            for op in kernels:
                op.py_kernels.update({key: functools.partial(dispatch, op, key) for key in keys})
                op._dispatch_cache.clear()
            yield
        finally:
            for op, found in before.items():
                op.py_kernels = found
                op._dispatch_cache.clear()


def is_checkpoint(node: Node) -> bool:
    """Whether this is how Dynamo records `torch.utils.checkpoint`: a call on a subgraph and its inputs."""
    return getattr(node.target, "__name__", "") in ("tag_activation_checkpoint", "wrap_activation_checkpoint")


def named_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that a call gives, by name."""
    return dict(zip((argument.name for argument in op._schema.arguments), args, strict=False), **kwargs)


def is_mutating(op: OpOverload) -> bool:
    return op._schema.is_mutable


def decomposition_of(op: OpOverload) -> Any:
    """torch's decomposition of an op, or None."""
    function = torch._decomp.decomposition_table.get(op)
    # torchair and torch_npu put functions there that give only shapes.
    return function if getattr(function, "__module__", "").startswith("torch.") else None


def overload_for(packet: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> OpOverload:
    """The overload of an op, such as `aten.add`, that these arguments select."""
    return getattr(packet, torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs))


def symbolic_size(shapes: ShapeEnv, name: str, example: int) -> Any:
    source = ConstantSource(name)
    return shapes.create_symintnode(shapes.create_symbol(example, source), hint=example, source=source)


def static_example(value: Any) -> Any:
    """A new tensor or number like `value`, with each symbolic size replaced by its hint."""
    if isinstance(value, torch.Tensor):
        layout = tree_map(static_example, (list(value.shape), list(value.stride())))
        return torch.empty_strided(*layout, dtype=value.dtype, device=value.device)
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value
