"""Paddle's names for the scaler's settings."""

from typing import Any


def _attribute(name: str) -> Any:
    return property(lambda self: getattr(self, name))


def _getter(name: str) -> Any:
    return lambda self: getattr(self, name)


def _setter(name: str) -> Any:
    return lambda self, value: self._configure(**{name: value})


class PaddleNames:
    _enable = _attribute("_enabled")
    _init_loss_scaling = _attribute("_init_scale")
    _incr_ratio = _attribute("_growth_factor")
    _decr_ratio = _attribute("_backoff_factor")
    _incr_every_n_steps = _attribute("_growth_interval")

    is_enable = _getter("_enabled")
    is_use_dynamic_loss_scaling = _getter("_use_dynamic_loss_scaling")
    get_init_loss_scaling = _getter("_init_scale")
    get_incr_ratio, set_incr_ratio = _getter("_growth_factor"), _setter("growth_factor")
    get_decr_ratio, set_decr_ratio = _getter("_backoff_factor"), _setter("backoff_factor")
    get_incr_every_n_steps, set_incr_every_n_steps = _getter("_growth_interval"), _setter("growth_interval")
    get_decr_every_n_nan_or_inf = _getter("_decr_every_n_nan_or_inf")
    set_decr_every_n_nan_or_inf = _setter("decr_every_n_nan_or_inf")
