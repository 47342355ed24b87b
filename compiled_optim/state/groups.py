"""The parameters in the groups of an optimizer."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from compiled_optim.rules.rule import Group


def params_in(groups: Iterable[Group]) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]


def params_of(optimizer: Any) -> list[Tensor]:
    return params_in(optimizer.param_groups)


def first_param(optimizer: Any) -> Tensor:
    """The first parameter, for its device and dtype. An empty tensor if there is none."""
    for group in optimizer.param_groups:
        for param in group["params"]:
            return param
    return torch.empty(0)
