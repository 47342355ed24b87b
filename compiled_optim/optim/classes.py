"""torch.optim's classes with our step: arguments, defaults, errors and checkpoint layout are inherited."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT, StateDict

from compiled_optim import api
from compiled_optim.optim.loading import load_in_place
from compiled_optim.step import entry


class _Absent:
    """An attribute that cannot be set."""

    def __get__(self, instance: object, owner: type) -> Any:
        raise AttributeError

    def __set__(self, instance: object, value: Any) -> None:
        pass


class _WithOurStep(torch.optim.Optimizer):
    step = entry.step
    __reduce_ex__ = api.reduce_compiled
    # torch sets this for fused=True. With it, Lightning refuses to clip, Accelerate misses skipped
    # steps, and torch_npu's scaler hands the step gradients that are still scaled.
    _step_supports_amp_scaling = _Absent()

    def load_state_dict(self, state_dict: StateDict) -> None:
        with load_in_place(self):
            super().load_state_dict(state_dict)


class Adam(_WithOurStep, torch.optim.Adam):
    """`torch.optim.Adam`, ready for `compile_step` and `torch.compile`. Eager until compiled."""


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, ready for `compile_step` and `torch.compile`. Eager until compiled."""


class SGD(_WithOurStep, torch.optim.SGD):
    """`torch.optim.SGD` plus `capturable`, ready for `compile_step` and `torch.compile`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | torch.Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        options: Any = {
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov, **options)
        if capturable:  # Otherwise the groups, and so checkpoints, are exactly torch's.
            for settings in (self.defaults, *self.param_groups):
                settings.setdefault("capturable", True)
