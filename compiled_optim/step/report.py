"""What `explain` returns."""

from dataclasses import dataclass, field

import torch

from compiled_optim.kernel.update import Kernel, PassReport, Update


@dataclass(frozen=True)
class BucketReport:
    """Tensors that one kernel updated in the last step."""

    _update: Update = field(repr=False)
    device: torch.device
    target: str
    tensors: int
    elements: int
    staged: bool
    _kernel: Kernel | None = field(repr=False)

    @property
    def kind(self) -> str:
        return str(self._update)

    @property
    def passes(self) -> tuple[PassReport, ...]:
        return self._kernel.reports if self._kernel else ()

    def __str__(self) -> str:
        lines = [
            f"{self.kind}, {self.device}: {self.tensors} tensors, {self.elements:,} elements -> {self.target}"
        ]
        if self.staged:
            lines.append("  staged: complex, or copied each step because the strides differ or leave gaps")
        lines += [f"  {report.name}: {report.matches} matched" for report in self.passes]
        return "\n".join(lines)


@dataclass(frozen=True)
class Report:
    target: str
    buckets: tuple[BucketReport, ...] = ()
    compilations: int = 0
    fallbacks: tuple[str, ...] = ()
    disabled: bool = False

    def __str__(self) -> str:
        lines = [f"target: {self.target}", f"compilations: {self.compilations}"]
        if self.disabled:
            lines.append("COMPILED_OPTIM_DISABLE is set: everything runs eagerly")
        lines += [str(bucket) for bucket in self.buckets] or [
            "no buckets: no step of ours has updated a tensor"
        ]
        lines += [f"fallback: {reason}" for reason in self.fallbacks] or ["no fallbacks"]
        return "\n".join(lines)
