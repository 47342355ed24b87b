"""Spell ops that torchair cannot convert with ops that it can.

    isnan(x)    ->    ne(x, x)
    max(x, dim).values    ->    reduce_max(x, [dim])

A kernel needs this only for its integer ops and its maxima, since `canonicalise` emits only ops that convert.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from compiled_optim._torch.tracing import OpOverload
from compiled_optim.ir.cann_ops import REDUCE_MAX
from compiled_optim.passes.analysis.nodes import dtype_of, elementwise
from compiled_optim.passes.explicit import evaluate
from compiled_optim.passes.splice import expand

aten = torch.ops.aten
_ELEMENTWISE = (
    "lerp.Tensor",
    "rsub.Scalar",  # It converts, but to Sxpy, for which CANN 8.1 lists no kernel.
    "fma.default",
    "isnan.default",
    "nan_to_num.default",
    "atan2.default",
    "copysign.Tensor",
    "clamp_max.default",
    "clamp_max.Tensor",
    "clamp_min.Tensor",
)


def _amax(x: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    return REDUCE_MAX(x, sorted(d % x.dim() for d in dim or range(x.dim())), keepdim) if x.dim() else x.max()


def _max_without_indices(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor]:
    """`max(dim)` without indices.

    torchair's ArgMaxWithValue would compute them even if nothing reads them.
    """
    return (_amax(x, [dim], keepdim),)


def _baddbmm(added: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`baddbmm` in separate ops. torchair does not cast `alpha` and `beta`, which is right only for fp32."""
    wide = torch.promote_types(left.dtype, torch.float32)
    result = torch.bmm(left, right).to(wide)
    result = result if alpha == 1 else result * alpha
    # As in torch, a `beta` of 0 leaves out even a NaN.
    return (result if beta == 0 else result + added.to(wide) * beta).to(left.dtype)


# For floating-point tensors only.
_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.amax.default: _amax,
    aten.max.dim: _max_without_indices,
    aten.amin.default: lambda x, *args, **kwargs: -_amax(-x, *args, **kwargs),
    aten.min.default: lambda x: -(-x).max(),
    aten.trunc.default: lambda x: torch.where(x < 0, x.ceil(), x.floor()),
    aten.exp2.default: lambda x: 2.0**x,
    aten.baddbmm.default: _baddbmm,
    aten.dot.default: lambda x, y: (x * y).sum(),
}


def _masked(x: Tensor, mask: int) -> Tensor:
    return x & torch.scalar_tensor(mask, dtype=x.dtype, device=x.device)


def _shifted(x: Tensor, count: int) -> Tensor:
    """`x >> count` as exact divisions.

    A2 and A3 divide int32 in fp32, which is exact only for multiples with at most 24 significant bits.
    """
    if count >= 7:
        return torch.div(_masked(x, -(1 << count)), 1 << count, rounding_mode="floor")
    low = torch.div(_masked(x, 0x80 - (1 << count)), 1 << count, rounding_mode="floor")
    return torch.div(_masked(x, -0x80), 1 << count, rounding_mode="floor") + low


# For integers and a Python number. torchair has no shifts, and takes a mask only as a tensor.
_BITWISE: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys((aten.bitwise_and.Scalar, aten.__and__.Scalar), _masked),
    **dict.fromkeys((aten.bitwise_right_shift.Tensor_Scalar, aten.__rshift__.Scalar), _shifted),
}


def decompose_for_torchair(gm: GraphModule) -> int:
    """Return the number of ops replaced."""
    matches = 0
    for node in list(gm.graph.nodes):
        if isinstance(node.target, OpOverload) and (function := _decomposition(node)):
            expand(node, function)
            matches += 1
    return matches


def _decomposition(node: Any) -> Callable[..., Tensor] | None:
    if node.target in _BITWISE:
        return _BITWISE[node.target] if dtype_of(node) in (torch.int32, torch.int64) else None
    if node.target is aten.max.dim and any(user.users and user.args[1] == 1 for user in node.users):
        return None
    if node.target in _DECOMPOSITIONS:
        dtype = dtype_of(node.args[0])
        return _DECOMPOSITIONS[node.target] if dtype is not None and dtype.is_floating_point else None
    op = elementwise(node, broadcasts=True) if node.target.__name__ in _ELEMENTWISE else None
    if op is None:
        return None
    return lambda *args, **kwargs: evaluate(node, op, dict(zip(op.arguments, args, strict=False), **kwargs))
