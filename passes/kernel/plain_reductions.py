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

from compiled_optim.ir.whole_ops import element_count
from compiled_optim.passes.analysis.extents import MAX, SUM
from compiled_optim.passes.splice import expand

aten = torch.ops.aten


def _sum(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return SUM(x if dtype is None else x.to(dtype), list(dim or range(x.dim())), keepdim)


def _widened(x: Tensor, result: torch.dtype) -> Tensor:
    """`x` in at least fp32. As in torch, only the result of a reduction is rounded to 16 bits."""
    return x.to(torch.promote_types(result, torch.float32))


def _count(x: Tensor, dim: Any) -> Tensor:
    return element_count(x, list(dim or range(x.dim())))


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    total = _sum(_widened(x, dtype or x.dtype), dim, keepdim)
    return (total / _count(x, dim).to(total.dtype)).to(dtype or x.dtype)


def _wide_variance(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    x, degrees = _widened(x, x.dtype), _count(x, dim) - (1 if correction is None else correction)
    deviation = x - _mean(x, dim, True)
    return _sum(deviation * deviation, dim, keepdim) / degrees.clamp(min=0).to(x.dtype)


def _sum_as_given(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    result = dtype or x.dtype
    if not result.is_floating_point:
        return _sum(x, dim, keepdim, dtype=dtype)
    return _sum(_widened(x.to(result), result), dim, keepdim).to(result)


def _norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    result = dtype or x.dtype
    x = _widened(x, result)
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
    **dict.fromkeys((aten.sum.default, SUM), _sum_as_given),
    **dict.fromkeys((aten.mean.default, aten.mean.dim), _mean),
    aten.var.correction: lambda x, *args, **kwargs: _wide_variance(x, *args, **kwargs).to(x.dtype),
    aten.std.correction: lambda x, *args, **kwargs: _wide_variance(x, *args, **kwargs).sqrt().to(x.dtype),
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
