"""Zeros for the gradients that only other ranks have, so that all ranks join the same collectives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compiled_optim.state.shards import is_sharded
from compiled_optim.state.spread import Cut, device_along, reduced

# A gradient's form is sent as one number. 0 is none, and 1 is the form of its parameter. Otherwise, the first
# digit gives the dtype, and each further one the placement along a dimension of the mesh.
_BASE = 32
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def stand_ins(
    params: list[Tensor], grads: list[Any], cuts: list[Cut], is_reduced: Callable[[int], bool]
) -> dict[int, Tensor]:
    """Zeros, by parameter index, for each gradient that this rank lacks and a collective needs.

    A collective needs it if its update `is_reduced`, or if it must be redistributed.
    """
    places_by_axes: dict[Any, list[int]] = {}
    for place, cut in enumerate(cuts):
        if cut:
            places_by_axes.setdefault(tuple([axis for axis, _ in cut]), []).append(place)
    made = {}
    for axes, places in places_by_axes.items():
        forms, device = [_form(params[place], grads[place]) for place in places], device_along(axes[0])
        if set(forms) == {1}:  # An upload would wait for the device.
            sent = torch.ones(len(forms), dtype=torch.int32, device=device)
        else:
            sent = torch.tensor(forms, dtype=torch.int32, device=device)
        found = reduced(sent, "max", axes)
        # Only a rank that lacks a gradient reads the answer.
        for place, form in () if all(forms) else zip(places, found.tolist(), strict=True):
            if form and grads[place] is None and (form >= _BASE or is_reduced(place)):
                made[place] = _zeros(params[place], form)
    return made


def _placements(param: Any) -> list[Any]:
    from torch.distributed.tensor import Partial, Replicate, Shard

    return [Replicate(), Partial("sum"), Partial("avg"), *map(Shard, range(param.dim()))]


def _form(param: Any, grad: Any) -> int:
    if grad is None:
        return 0
    form = 2 + _DTYPES.index(grad.dtype) if grad.dtype != param.dtype and grad.dtype in _DTYPES else 1
    if is_sharded(param) and is_sharded(grad) and grad.placements != param.placements:
        known = _placements(param)
        for digit, placement in enumerate(grad.placements, 1):
            form += _BASE**digit * (1 + known.index(placement) if placement in known else 0)
    return form


def _zeros(param: Any, form: int) -> Tensor:
    dtype = param.dtype if form % _BASE == 1 else _DTYPES[form % _BASE - 2]
    if form < _BASE:
        return torch.zeros_like(param, dtype=dtype)
    from torch.distributed.tensor import zeros

    placements = [
        [usual, *_placements(param)][form // _BASE**digit % _BASE]
        for digit, usual in enumerate(param.placements, 1)
    ]
    return zeros(param.shape, dtype=dtype, device_mesh=param.device_mesh, placements=placements)
