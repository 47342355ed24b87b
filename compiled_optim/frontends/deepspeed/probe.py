"""Checks that a ZeRO optimizer's code is the code that folding was written and tested for.

DeepSpeed has no interface for this, so a method counts as known only if its code is the same, line by line.
"""

import functools
import inspect
import sys
import zlib
from collections.abc import Callable
from typing import Any

import torch

# For each attribute, the feature that steps in another way when it is set.
_FEATURES = {
    "torch_autocast_gradscaler": "torch_autocast with fp16",
    "zenflow": "ZenFlow",
    "swap_optimizer": "offload to NVMe",
    "use_muon": "DeepSpeed's Muon",
}


def why_unknown(zero: Any, relied_on: dict[str, int], step: Callable[..., Any]) -> str | None:
    """Why this optimizer's code is not known, or None. `step` is its method from before we wrapped it."""
    release = f"{type(zero).__name__} of DeepSpeed {sys.modules['deepspeed'].__version__}"
    if not relied_on:
        return f"{release} is not a class that we know"
    for name, expected in relied_on.items():
        method = step if name == "step" else getattr(zero, name, None)
        if fingerprint(getattr(method, "__func__", method)) != expected:
            return f"{name} in {release} is not the code that we know"
    return None


def why_unusual(zero: Any) -> str | None:
    if feature := next((feature for name, feature in _FEATURES.items() if getattr(zero, name, None)), None):
        return f"{feature} steps in another way"
    return None if zero.master_weights_and_grads_dtype == torch.float32 else "its masters are not fp32"


@functools.lru_cache(64)
def fingerprint(function: Any) -> int | None:
    """A checksum of a function's source, less its blank lines and comments. None if there is no source."""
    try:
        # DeepSpeed's decorator for profiling keeps the function only in its closure.
        function = inspect.getclosurevars(function).nonlocals.get("func", function)
        lines = inspect.getsource(function).splitlines()
    except (OSError, TypeError):
        return None
    return zlib.crc32("\n".join(line for line in lines if line.strip()[:1] not in ("", "#")).encode())
