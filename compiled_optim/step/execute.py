"""Hands batches to their targets, falling back to eager aloud, and keeps the record for `explain`."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compiled_optim.ir.kernel import KernelKey
from compiled_optim.step.batch import Batch
from compiled_optim.step.formula import measuring_update
from compiled_optim.step.report import BucketReport, GraphReport, Report
from compiled_optim.targets import eager, inductor
from compiled_optim.targets.ascend import bridge
from compiled_optim.targets.ascend import target as ascend
from compiled_optim.targets.base import (
    Bucket,
    FallbackWarning,
    Launch,
    Target,
    TargetError,
    is_disabled,
    summary,
)
from compiled_optim.targets.cpu import target as cpu

TARGETS: dict[str, Target] = {
    "cpu": cpu.prepare,
    "inductor": inductor.prepare,
    "ascend": ascend.prepare,
    "eager": eager.prepare,
}
_AUTOMATIC = {"cpu": "cpu", "cuda": "inductor", "xpu": "inductor", "npu": "ascend"}


class Executor:
    def __init__(self, target: str, strict: bool, compiler_config: Any = None) -> None:
        if target not in ("auto", *TARGETS):
            raise ValueError(f"Unknown target {target!r}; choose one of {', '.join(('auto', *TARGETS))}")
        if target == "ascend" and not is_disabled():
            bridge.load_torchair()
        if compiler_config is not None:
            bridge.check_config(compiler_config)
        self._targets = {**TARGETS, "ascend": functools.partial(ascend.prepare, config=compiler_config)}
        self.compiler_config = compiler_config
        self.target = target
        self.strict = strict
        self.compilations = 0
        self._fallbacks: list[str] = []
        self._failed: set[tuple[KernelKey, torch.device]] = set()
        self.last: list[BucketReport] = []
        self.graphs: list[GraphReport] = []
        self.graph_breaks: dict[str, None] = {}

    def prepare(
        self, batches: Sequence[Batch], together: Callable[[list[Bucket]], list[Launch]] | None = None
    ) -> Callable[[], None]:
        """Compile and stage; the returned call writes. `together` stands in for the targets."""
        staged = [batch.staged() for batch in batches]
        buckets = [bucket for bucket, _ in staged]
        for batch, bucket in zip(batches, buckets, strict=True):
            if batch.rescaling is not None:
                _, measure = self._launch(dataclasses.replace(bucket, key=measuring_update(bucket.key)))
                batch.rescaling.feed(bucket, measure.run())
        if together is None:
            named = [self._launch(bucket) for bucket in buckets]
        else:
            named = [("torch.compile", launch) for launch in together(buckets)]
        self.last = [
            BucketReport(
                batch.key,
                batch.device,
                name,
                len(batch.sizes),
                sum(bucket.sizes),
                not batch.uniform,
                launch.kernel,
            )
            for batch, bucket, (name, launch) in zip(batches, buckets, named, strict=True)
        ]

        def run() -> None:
            for _, launch in named:
                launch.run()
            for batch, (_, write_back) in zip(batches, staged, strict=True):
                for original, copy in write_back:
                    original.copy_(copy)
                if batch.rescaling is not None:
                    batch.rescaling.commit()
                # Autograd must notice that a weight it saved has changed.
                for index in batch.key.writes:
                    torch.autograd.graph.increment_version(batch.columns[index])

        return run

    def target_for(self, device: torch.device) -> str | None:
        return _AUTOMATIC.get(device.type) if self.target == "auto" else self.target

    def _launch(self, bucket: Bucket) -> tuple[str, Launch]:
        name = self.target_for(bucket.device)
        if is_disabled() or (self._failed and (bucket.key, bucket.device) in self._failed):
            name = "eager"
        try:
            if name is None:
                raise TargetError(f"there is no target for {bucket.device.type} tensors")
            launch = self._targets[name](bucket)
        except (Warning, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Compilers fail in many ways, and none has written anything.
            cause = (
                str(error)
                if isinstance(error, TargetError)
                else f"the {name} target failed: {summary(error)}"
            )
            self.fall_back(cause, error)
            self._failed.add((bucket.key, bucket.device))
            return "eager", eager.prepare(bucket)
        self.compilations += launch.compilations
        return name, launch

    def fall_back(self, reason: str, cause: Exception | None = None) -> None:
        """Note that something is about to run eagerly: an error if strict, else one warning per reason."""
        if self.target == "eager" or is_disabled():
            return
        if self.strict:
            raise RuntimeError(f"strict=True, and the step would run eagerly: {reason}") from cause
        self.note(f"running eagerly: {reason}")

    def note(self, message: str) -> None:
        if message not in self._fallbacks:
            warnings.warn(f"compiled_optim is {message}", FallbackWarning, stacklevel=2)
            self._fallbacks.append(message)

    def report(self) -> Report:
        return Report(
            self.target,
            tuple(self.last),
            self.compilations,
            tuple(self._fallbacks),
            is_disabled(),
            tuple(self.graphs),
            tuple(self.graph_breaks),
        )
