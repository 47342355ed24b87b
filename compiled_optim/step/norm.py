"""One read of the gradients that gives their global norm, and shows whether any is not finite."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir import layout
from compiled_optim.state.shards import global_norm
from compiled_optim.step.overlap import refuse_freed
from compiled_optim.storage.formats import widened
from compiled_optim.targets.cpu import norm as cpu_norm


def norm_buffer(optimizer: Any) -> Tensor:
    """`optimizer.grad_norm`: one tensor, on the parameters' device, that every step overwrites."""
    first = next((param for group in optimizer.param_groups for param in group["params"]), torch.empty(0))
    dtype = torch.float64 if layout.real_dtype(first) == torch.float64 else torch.float32
    buffer = getattr(optimizer, "grad_norm", None)
    if not isinstance(buffer, Tensor) or (buffer.device, buffer.dtype) != (first.device, dtype):
        buffer = optimizer.grad_norm = torch.zeros((), dtype=dtype, device=first.device)
    return buffer


def _real_values(grad: Tensor) -> Tensor:
    values = grad.coalesce().values() if grad.is_sparse else grad
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def traceable_norm(grads: list[Tensor], inverse_scale: Tensor | None) -> Tensor:
    """For a graph, in which unscaling each element first is free."""

    def norm(own: list[Tensor]) -> Tensor:
        sums = []
        for grad in own:
            values = widened(_real_values(grad))
            values = values if inverse_scale is None else values * inverse_scale.to(values.device)
            sums.append((values * values).sum().to(own[0].device))
        return torch.stack(sums).sum().sqrt()

    return global_norm(grads, norm, 2)


def foreach_norm(grads: list[Tensor], order: float) -> Tensor:
    """A launch per device and dtype. The largest magnitude (`inf`) cannot overflow, as a sum can."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for values in map(_real_values, grads):
        if values.numel():
            groups.setdefault((values.device, values.dtype), []).append(values)
    norms = [torch.zeros(1, device=grads[0].device)]
    for (_, dtype), tensors in groups.items():
        wide = torch.promote_types(dtype, torch.float32)
        norms.append(torch.stack(torch._foreach_norm(tensors, order, dtype=wide)).to(grads[0].device))
    return torch.linalg.vector_norm(torch.cat(norms), order)


class NativeNorm:
    """The `cpu` target's reduction, for gradients that it can reach."""

    def __init__(self) -> None:
        self._fit: Callable[..., bool] | None = None
        self._count = 0

    def __call__(self, grads: list[Tensor]) -> Tensor | None:
        if self._fit is None or len(grads) != self._count or not self._fit(*grads):
            if not all(
                g.is_cpu and not layout.why_unreachable((g,)) and layout.is_uniform((g,)) for g in grads
            ):
                return None
            self._fit, self._count = layout.guard(grads), len(grads)
        addresses = list(map(Tensor.data_ptr, grads))
        refuse_freed(grads, addresses)
        return torch.scalar_tensor(cpu_norm.norm(grads, addresses), dtype=torch.float64, device="cpu")
