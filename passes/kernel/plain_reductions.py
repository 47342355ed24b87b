"""Spell means, norms, variances and minima with the two reductions that targets have.

    linalg_vector_norm(x)    ->    sqrt(sum(x * x))

Any other op stays, and is later run by torch on a stack of tensors.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from compiled_optim.passes.splice import expand

aten = torch.ops.aten
SUM, MAX = aten.sum.dim_IntList, aten.amax.default


def _sum(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return SUM(x if dtype is None else x.to(dtype), list(dim or range(x.dim())), keepdim)


def _count(x: Tensor, dim: Any) -> int:
    return math.prod(x.shape[axis] for axis in dim or range(x.dim()))


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return _sum(x, dim, keepdim, dtype=dtype) / _count(x, dim)


def _variance(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    deviation, degrees = x - _mean(x, dim, True), _count(x, dim) - (1 if correction is None else correction)
    return _sum(deviation * deviation, dim, keepdim) / max(degrees, 0)


def _norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    result = dtype or x.dtype
    x = x.to(torch.promote_types(result, torch.float32))  # torch does not round the squares either.
    if math.isinf(ord):
        norm = (_min if ord < 0 else MAX)(x.abs(), dim or [], keepdim)
    elif ord == 2:
        norm = _sum(x * x, dim, keepdim).sqrt()
    else:
        norm = (
            _sum(x.abs() ** ord, dim, keepdim) ** (1 / ord)
            if ord
            else _sum((x != 0).to(x.dtype), dim, keepdim)
        )
    return norm.to(result)


def _min(x: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    if x.dtype == torch.bool:  # A mask cannot be negated.
        return _min(x.float(), dim, keepdim) != 0
    return -MAX(-x, dim, keepdim)


_SPELLINGS: dict[Any, Callable[..., Tensor]] = {
    aten.sum.default: _sum,
    **dict.fromkeys((aten.mean.default, aten.mean.dim), _mean),
    aten.var.correction: _variance,
    aten.std.correction: lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
    aten.linalg_vector_norm.default: _norm,
    aten.max.default: MAX,
    **dict.fromkeys((aten.min.default, aten.amin.default), _min),
}


def plain_reductions(gm: GraphModule) -> int:
    """Return the number of ops replaced."""
    found = [node for node in gm.graph.nodes if node.target in _SPELLINGS]
    for node in found:
        expand(node, _SPELLINGS[node.target])
    return len(found)
