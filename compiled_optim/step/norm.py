"""The gradient norm as two stages: a sum of squares over all gradients, then the numbers derived from it."""

import functools
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.tensors import guard
from compiled_optim.ir import layout
from compiled_optim.ir.kernel import KernelKey, Scalar
from compiled_optim.ir.stages import Grid, any_vector
from compiled_optim.passes.kernel.split_stages import split_stages
from compiled_optim.targets.base import Bucket, Target

# Computes the outputs, such as the clip factor, from the norm and some scalars.
Finish = Callable[..., Sequence[Tensor]]


def norm_itself(norm: Tensor) -> tuple[Tensor]:
    return (norm,)


@dataclass(frozen=True)
class _NormFormula:
    """The norm of gradients of one dtype. Its first scalar is the norm of those with earlier dtypes."""

    finish: Finish
    scalar_count: int

    def __call__(self, earlier: Tensor, *inputs: Tensor) -> None:
        scalars, (grad, *outputs) = inputs[: self.scalar_count], inputs[self.scalar_count :]
        wide = grad.double()  # So the norm is finite exactly when all narrower gradients are.
        norm = ((wide * wide).sum() + earlier * earlier).sqrt()
        for output, value in zip(outputs, self.finish(norm, *scalars), strict=True):
            output.copy_(value)


@functools.cache
def _norm_key(finish: Finish, scalar_count: int, dtypes: tuple[torch.dtype, ...]) -> KernelKey:
    outputs = tuple(range(1, len(dtypes)))
    small = tuple([(index, lambda shape: ()) for index in outputs])
    formula = _NormFormula(finish, scalar_count)
    key = KernelKey(formula, 1 + scalar_count, dtypes, outputs, stand_in=any_vector, small=small)
    run: Any = split_stages(key, (1,)).runs[0]
    return replace(run.key, formula=replace(run.key.formula, is_joined=True, name="the gradient norm"))


class GradNorm:
    """Computes norms on targets that take addresses. It caches layouts, but keeps no gradient alive."""

    def __init__(self) -> None:
        self._count, self._fits = -1, guard([])
        # For each dtype: which of the gradients have it and are not empty, and their grids.
        self._rows: dict[torch.dtype, tuple[list[bool], tuple[Grid, ...]]] = {}
        self._numbers: dict[tuple[str, torch.device], Tensor] = {}

    def number(self, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A 0-d buffer for a result. Each step reuses it, so cached address tables stay valid."""
        if (name, device) not in self._numbers:
            with torch.inference_mode(False):
                self._numbers[name, device] = torch.empty((), dtype=dtype, device=device)
        return self._numbers[name, device]

    def of(self, target: Target, grads: list[Tensor]) -> Tensor | None:
        """The L2 norm in fp64, or None if no kernel can take these gradients."""
        norm = torch.empty((), dtype=torch.float64, device=grads[0].device)
        return norm if self.store(target, grads, norm_itself, [], [norm]) else None

    def store(
        self,
        target: Target,
        grads: list[Tensor],
        finish: Finish,
        scalars: list[Scalar],
        outputs: list[Tensor],
    ) -> bool:
        """Store `finish(L2 norm, *scalars)` in `outputs` with no torch op, or return False and do nothing."""
        device = grads[0].device
        if not self._learn(grads) or any(t.device != device for t in outputs):
            return False
        addresses = list(map(Tensor.data_ptr, grads))
        if min(addresses) < layout.LARGEST_OFFSET:
            layout.refuse_freed(grads, addresses)
        launches, earlier = [], list[Scalar]([0.0])
        for number, (dtype, (chosen, grids)) in enumerate(self._rows.items(), 1):
            so_far = [self.number("norm", torch.float64, device)]
            work, given, results = (
                (finish, scalars, outputs) if number == len(self._rows) else (norm_itself, [], so_far)
            )
            key, rows = _norm_key(work, len(given), (dtype, *[t.dtype for t in results])), len(grids)
            bucket = Bucket(
                key, device, [], [], [(*earlier, *given)], array("i", bytes(4 * rows)), grids=grids
            )
            bucket.addresses = array("Q", list(compress(addresses, chosen)))
            for result in results:
                bucket.addresses += array("Q", [result.data_ptr()]) * rows
            launches.append(target.prepare(bucket))
            earlier = [*so_far]
        target.run(launches)
        return True

    def _learn(self, grads: list[Tensor]) -> bool:
        """Update the cached layouts. Returns whether a kernel can take these gradients."""
        if len(grads) != self._count or not self._fits(*grads):
            device = grads[0].device
            if not all(
                g.device == device and not layout.why_unreachable((g,)) and layout.is_uniform((g,))
                for g in grads
            ):
                return False
            self._count, self._fits, self._rows = len(grads), guard(grads), {}
            for dtype in dict.fromkeys(grad.dtype for grad in grads if grad.numel()):
                chosen = [grad.dtype == dtype and grad.numel() > 0 for grad in grads]
                self._rows[dtype] = chosen, tuple([Grid(1, 1, g.numel()) for g in compress(grads, chosen)])
        return bool(self._rows)


def torch_norm(grads: list[Tensor], order: float) -> Tensor:
    """The norm by torch's ops, for gradients or targets that `GradNorm` cannot serve.

    With `order` inf, it is finite exactly when all gradients are.
    """
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for values in map(layout.real_values, grads):
        if values.numel():
            groups.setdefault((values.device, values.dtype), []).append(values)
    norms = [torch.zeros(1, device=grads[0].device)]
    for (device, dtype), tensors in groups.items():
        wide = torch.promote_types(dtype, torch.float32)
        if wide == dtype or device.type in ("cpu", "cuda", "xpu"):
            found = torch._foreach_norm(tensors, order, dtype=wide)
        else:  # On an NPU, the op above first makes a wide copy of every tensor.
            found = tuple([torch.linalg.vector_norm(tensor, order, dtype=wide) for tensor in tensors])
        norms.append(torch.stack(found).to(grads[0].device))
    return torch.linalg.vector_norm(torch.cat(norms), order)
