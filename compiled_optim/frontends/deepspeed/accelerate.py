"""Keeps Accelerate from replacing an optimizer of ours by CPUAdam, which has another rule and other state."""

import contextlib
import functools
import importlib
import importlib.util
import sys
from typing import Any

from compiled_optim.step.stepper import STEPPER

_SWAP = "map_pytorch_optim_to_deepspeed"


def refuse_swap() -> None:
    """Have the function that `prepare` calls under offload raise for our optimizers."""
    module = sys.modules.get("accelerate.accelerator") or _import_if_needed()
    swap = getattr(module, _SWAP, None)
    if swap is None or hasattr(swap, "refuses_ours"):
        return

    @functools.wraps(swap)
    def checked(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(optimizer, STEPPER):
            raise RuntimeError(
                f"Under offload, Accelerate would replace this {type(optimizer).__name__} by DeepSpeed's own "
                'CPU optimizer. Set "zero_force_ds_cpu_optimizer": false in the DeepSpeed config, and call '
                "compiled_optim.use_in_deepspeed on the model that prepare returns"
            )
        return swap(optimizer, *args, **kwargs)

    vars(checked)["refuses_ours"] = True
    setattr(module, _SWAP, checked)


@functools.cache
def _import_if_needed() -> Any:
    """A program may import Accelerate only after it has made its optimizer."""
    with contextlib.suppress(ImportError, ValueError):  # `find_spec` refuses a module that has no spec.
        if importlib.util.find_spec("deepspeed"):
            return importlib.import_module("accelerate.accelerator")
    return None
