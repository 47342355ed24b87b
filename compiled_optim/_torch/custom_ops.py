"""Defines ops that compilers call without looking inside."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("compiled_optim", "FRAGMENT")


def define_host_op(schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An op whose Python body must run on every call, so that it is never recorded in a CUDA graph."""
    tags = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
    name = _library.define(schema, tags=tags)
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"compiled_optim::{name}", fake, lib=_library)
    return getattr(torch.ops.compiled_optim, name).default
