"""Folds an offloading engine's gradient multiply and 16-bit copy into the step's kernels."""

import dataclasses
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from compiled_optim.ir import layout
from compiled_optim.ir.stages import any_vector
from compiled_optim.step.formula import copying_key
from compiled_optim.step.plan import Plan
from compiled_optim.targets.base import Bucket


@dataclass
class Folded:
    """The gradient factor and the 16-bit copies that one step applies besides its update."""

    # Multiplies each gradient as it is read.
    grad_factor: Tensor | None
    # For some weights, a buffer that receives the new value in 16 bits.
    copies: dict[Tensor, Tensor]
    # The weights whose buffers a kernel has written. The caller writes the others.
    copied: set[Tensor] = field(default_factory=set)

    def add_to(self, plan: Plan) -> None:
        """Make each buffer one more operand of its weight's kernel, where that kernel can reach it."""
        if plan.leftovers:  # One of them may share a weight's memory, or be the same weight.
            return
        for bucket in list(plan.buckets):
            is_flat = bucket.key.stand_in in (None, any_vector) and bucket.placement is None
            if bucket.device.type != "cpu" or not is_flat or bucket.copied or bucket.advance:
                continue
            rows: dict[torch.dtype | None, list[int]] = {}
            for row, weight in enumerate(bucket.columns[0]):
                rows.setdefault(self._reachable_dtype(weight), []).append(row)
            plan.buckets.remove(bucket)
            for dtype, chosen in rows.items():
                part = bucket.only(chosen)
                if dtype is not None:
                    part = self._copying(part, dtype)
                    plan.counts.append(partial(self._note, part.columns[0]))
                plan.buckets.append(part)

    def _reachable_dtype(self, weight: Tensor) -> torch.dtype | None:
        buffer = self.copies.get(weight)
        if buffer is None or buffer.device != weight.device or layout.why_unreachable((buffer,)):
            return None
        return buffer.dtype if layout.is_uniform((weight, buffer)) else None

    def _copying(self, bucket: Bucket, dtype: torch.dtype) -> Bucket:
        columns = [*bucket.columns, [self.copies[weight] for weight in bucket.columns[0]]]
        return dataclasses.replace(bucket, key=copying_key(bucket.key, dtype), columns=columns)

    def _note(self, weights: list[Tensor], skip: Tensor | None) -> None:
        """Record that these weights were copied. The kernel does that even in a skipped step."""
        self.copied.update(weights)
