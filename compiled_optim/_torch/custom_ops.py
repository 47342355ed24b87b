"""Defines ops that compilers call without looking inside."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from compiled_optim._torch.tracing import _default_dispatch_keys

_library = torch.library.Library("compiled_optim", "FRAGMENT")


def define_host_op(schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Define an op whose Python body runs on every call. It is never recorded in a CUDA graph."""
    tags = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
    name = _library.define(schema, tags=tags)
    _library.impl(name, functools.partial(_as_plain_python, function), "CompositeExplicitAutograd")
    torch.library.register_fake(f"compiled_optim::{name}", fake, lib=_library)
    return getattr(torch.ops.compiled_optim, name).default


def _as_plain_python(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` with the default dispatch keys.

    A dispatch mode, such as Inductor's on a graph's first run, switches off all keys above Python's. `vmap`
    needs one of them, and would fail halfway through a step.
    """
    if not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.FuncTorchBatched):
        return function(*args)
    with torch._C._ForceDispatchKeyGuard(
        torch._C._dispatch_tls_local_include_set(), _default_dispatch_keys()[1]
    ):
        return function(*args)
