"""The scaler's arguments, under PyTorch's or Paddle's names and in either's positional order."""

from typing import Any

import torch

_TORCH_ORDER = ("init_scale", "growth_factor", "backoff_factor", "growth_interval", "enabled")
_PADDLE_NAMES = {
    "enable": "enabled",
    "init_loss_scaling": "init_scale",
    "incr_ratio": "growth_factor",
    "decr_ratio": "backoff_factor",
    "incr_every_n_steps": "growth_interval",
    "decr_every_n_nan_or_inf": "decr_every_n_nan_or_inf",
    "use_dynamic_loss_scaling": "use_dynamic_loss_scaling",
}


def resolve(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The given settings under PyTorch's names.

    The type of the first argument tells whose order they are in.
    """
    if args and isinstance(args[0], bool):
        order = tuple(_PADDLE_NAMES)
    elif args and isinstance(args[0], str | torch.device):
        order = ("device", *_TORCH_ORDER)
    else:
        order = _TORCH_ORDER
    if len(args) > len(order):
        raise TypeError(
            f"Expected at most {len(order)} positional arguments ({', '.join(order)}), got {len(args)}"
        )

    spellings: dict[str, str] = {}
    settings = {}
    for spelled, value in (*zip(order, args, strict=False), *kwargs.items()):
        name = _PADDLE_NAMES.get(spelled, spelled)
        if name not in ("device", *_PADDLE_NAMES.values()):
            raise TypeError(f"Unexpected argument {spelled!r}")
        if name in settings:
            raise ValueError(f"{spellings[name]!r} and {spelled!r} are the same setting; give only one")
        spellings[name], settings[name] = spelled, value
    settings.pop("device", None)  # The scale follows the loss.
    return settings
