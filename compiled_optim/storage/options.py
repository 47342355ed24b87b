"""Checks the precision keywords, and turns them into a `Storage`."""

import numbers
from typing import Any

import torch

from compiled_optim.ir.stages import StateShape
from compiled_optim.storage.formats import FP8, Format
from compiled_optim.storage.storage import EMA, MASTER, NORMS, REMAINDER, Storage

DEFAULTS: dict[str, Any] = {
    "master_weights": None,
    "state_dtype": None,
    "stochastic_rounding": False,
    "ema_decay": None,
    "track_norms": False,
}
# Our keywords that change a formula. Only a rule with a field of that name takes one.
CAUTIONS = ("cautious", "cautious_weight_decay")
_ALLOWED = {
    "master_weights": (None, False, True, "remainder", torch.float32, torch.float16),
    "state_dtype": (None, torch.float32, torch.bfloat16, torch.float16, FP8, torch.int8),
    "stochastic_rounding": (None, False, True),
    "track_norms": (None, False, True),
    **dict.fromkeys(CAUTIONS, (None, False, True)),
}
_HALF = (torch.float16, torch.bfloat16)
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in _ALLOWED["state_dtype"] if dtype}


def with_dtypes(options: dict[str, Any]) -> dict[str, Any]:
    """A copy of the options, with dtype names such as `"bfloat16"` replaced by dtypes."""
    return {**options, **{name: _parsed(options[name]) for name in DEFAULTS if name in options}}


def with_dtype_names(options: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `with_dtypes`."""
    names = {key: name for name, dtype in _DTYPES.items() for key in DEFAULTS if options.get(key) is dtype}
    return {**options, **names}


def _parsed(value: Any) -> Any:
    return _DTYPES.get(value, value) if isinstance(value, str) else value


def check_options(options: dict[str, Any]) -> None:
    for name, allowed in _ALLOWED.items():
        if options.get(name) not in allowed and _parsed(options[name]) not in allowed:
            raise ValueError(
                f"{name} must be one of {', '.join(map(repr, allowed))}, but is {options[name]!r}"
            )
    decay = options.get("ema_decay")
    if decay is not None and not isinstance(decay, torch.Tensor):
        is_number = isinstance(decay, (int, float, numbers.Real)) and not isinstance(decay, bool)
        if not (is_number and 0 <= decay <= 1):
            raise ValueError(f"ema_decay must be None or a number from 0 to 1, but is {decay!r}")
    if options.get("differentiable"):
        for name in [name for name in (*DEFAULTS, *CAUTIONS) if options.get(name)]:
            raise ValueError(f"{name} cannot be combined with differentiable=True")


def storage_for(
    options: dict[str, Any],
    weight: torch.dtype,
    dtypes: dict[str, torch.dtype | None],
    second_moments: tuple[str, ...],
    shapes: dict[str, StateShape],
    widens_fp16: bool,
) -> Storage:
    """The storage for one weight.

    `dtypes` has the dtype asked for each state key, or None for the default.
    """
    wide = torch.float64 if weight == torch.float64 else torch.float32
    tracked = {EMA: Format(wide if weight.is_floating_point else None)} if options.get("ema_decay") else {}
    if options.get("track_norms"):
        tracked.update({key: Format(wide, shape="tensor") for key in NORMS})
    if not weight.is_floating_point or options.get("differentiable"):
        plain = {**{key: Format(shape=shapes.get(key)) for key in dtypes}, **tracked}
        return Storage(Format(), tuple(plain), tuple(plain.values()), tuple(tracked))
    # In fp16, small second moments and eps are zero, and small updates are lost.
    is_widened = widens_fp16 and weight == torch.float16
    stochastic = bool(options.get("stochastic_rounding"))
    chosen = options.get("master_weights")
    master = _master(is_widened if chosen is None else chosen, weight, stochastic)

    formats = {}
    for key, asked in dtypes.items():
        dtype = asked or (torch.float32 if is_widened or master is not None else None)
        if key in shapes:  # It is small, so narrowing it would save nothing.
            formats[key] = Format(wide if dtype or stochastic else None, shape=shapes[key])
            continue
        is_square = key in second_moments
        # Rounded to nearest, an 8-bit moment would never decay, nor would a second moment in bf16.
        stalls = dtype in (FP8, torch.int8) or (
            options["state_dtype"] == dtype == torch.bfloat16 and is_square
        )
        dithers = stalls or (stochastic and (dtype or weight) in _HALF)
        formats[key] = Format(dtype, dithers, is_square)
    formats.update(tracked)
    if master is not None:
        formats[MASTER] = master
    weight_format = Format(stochastic=stochastic and master is None and weight in _HALF)
    return Storage(weight_format, tuple(formats), tuple(formats.values()), tuple(tracked))


def _master(chosen: Any, weight: torch.dtype, stochastic: bool) -> Format | None:
    if not chosen or weight not in _HALF:
        return None
    if chosen == "remainder" and weight == torch.bfloat16:
        return REMAINDER
    return Format(torch.float16, stochastic) if chosen == torch.float16 else Format(torch.float32)
