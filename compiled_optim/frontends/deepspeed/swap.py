"""Keeps Accelerate and the Trainer from replacing our optimizer by one with another rule and other state."""

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from compiled_optim.step.stepper import STEPPER


def refuse_swap() -> None:
    """Have the functions that would replace an optimizer of ours raise instead."""
    _wrap("accelerate.accelerator", "map_pytorch_optim_to_deepspeed", _in_prepare)
    _wrap("transformers.trainer", "deepspeed_init", _in_trainer)


def _wrap(module_name: str, name: str, wrapper: Callable[..., Any]) -> None:
    module = sys.modules.get(module_name) or _import_if_needed(module_name)
    original = getattr(module, name, None)
    if original is not None and getattr(original, "func", None) is not wrapper:
        setattr(module, name, functools.update_wrapper(functools.partial(wrapper, original), original))


def _in_prepare(swap: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if hasattr(optimizer, STEPPER):
        raise RuntimeError(
            f"Under offload, Accelerate would replace this {type(optimizer).__name__} by DeepSpeed's own "
            'CPU optimizer. Set "zero_force_ds_cpu_optimizer": false in the DeepSpeed config. Outside a '
            "Trainer, also call compiled_optim.use_in_deepspeed on the model that prepare returns"
        )
    return swap(optimizer, *args, **kwargs)


def _in_trainer(build: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    given = trainer.optimizer
    built, scheduler = build(trainer, *args, **kwargs)
    if hasattr(given, STEPPER) and built is not None and not hasattr(built, STEPPER):
        trainer.optimizer = given
        raise RuntimeError(
            f"Under DeepSpeed, the Trainer would drop this {type(given).__name__} and build an optimizer of "
            "its own. Give it none, and call compiled_optim.use_in_trainer with the class and its options"
        )
    return built, scheduler


@functools.cache
def _import_if_needed(name: str) -> Any:
    """Import a module if DeepSpeed is installed, since a program may import it after making its optimizer."""
    # `find_spec` refuses a module that has no spec, and transformers wraps an ImportError in a RuntimeError.
    with contextlib.suppress(ImportError, ValueError, RuntimeError):
        if importlib.util.find_spec("deepspeed"):
            return importlib.import_module(name)
    return None
