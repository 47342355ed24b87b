"""Runs a plan on its targets, falls back to eager with a warning, and keeps the record for `explain`."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.dynamo import is_being_traced
from compiled_optim._torch.optimizer import named_range
from compiled_optim.ir.kernel import KernelKey
from compiled_optim.state.signals import uninterrupted
from compiled_optim.step.interrupted import commit_updated
from compiled_optim.step.leftovers import update_leftovers
from compiled_optim.step.norm import GradNorm, torch_norm
from compiled_optim.step.plan import Plan
from compiled_optim.step.report import BucketReport, GraphReport, Report, host_threads, merged
from compiled_optim.step.scaling import GradScaling, ScalingRequest, emit_norm, unscaled
from compiled_optim.step.selection import GroupSlice
from compiled_optim.step.stage_parts import needs_row_major, spans_params
from compiled_optim.step.stages import StagedLaunches
from compiled_optim.targets.base import (
    Bucket,
    FallbackWarning,
    Launch,
    Target,
    TargetError,
    is_disabled,
    summary,
)
from compiled_optim.targets.device_graphs import is_recording
from compiled_optim.targets.registry import AUTOMATIC, TARGETS, VARIANTS, check_choice


class StalePlan(Exception):
    """The plan was made for a target that has just been replaced. Nothing is written: plan again."""


def _needs_row_major(bucket: Bucket) -> bool:
    return any(needs_row_major(bucket.key, shape) for shape in set(bucket.shapes) or [()])


class Executor:
    def __init__(
        self,
        target: str,
        strict: bool = False,
        compiler_config: Any = None,
        fallback: Target | None = None,
        threads: int | None = None,
    ) -> None:
        """`fallback` takes over from a target that fails. By default that is eager, with a warning."""
        if fallback is None or target != fallback.name:
            check_choice(target, compiler_config)
        self.target, self.strict, self.compiler_config = target, strict, compiler_config
        self._targets: dict[Any, Target] = {
            name: cls(compiler_config) for name, cls in {**TARGETS, **VARIANTS}.items()
        }
        self.threads = self._targets["cpu"].threads = threads
        self._eager = self._targets["eager"]
        self.fallback = fallback or self._eager
        self._failed: set[tuple[KernelKey | None, torch.device]] = set()
        self._successors: dict[torch.device, Target] = {}
        # For each device whose target supports the native scan, the kernels that have already run there.
        self.addressable: dict[torch.device, set[KernelKey]] = {}
        self._norm = GradNorm()
        # The buckets of the last steady plan, with their launches and reports.
        self._steady: tuple[list[Bucket], dict[Target, list[Launch]], list[BucketReport]] = [], {}, []

        self.compilations = 0
        self._fallbacks: list[str] = []
        self.last: list[BucketReport] = []
        self.graphs: list[GraphReport] = []
        self.graph_breaks: dict[str, None] = {}

    def target_for(self, device: torch.device) -> Target:
        if is_disabled():
            return self._eager
        if self._successors and device in self._successors:
            return self._successors[device]
        name = AUTOMATIC.get(device.type, "") if self.target == "auto" else self.target
        return self._targets.get((name, device.type)) or self._targets.get(name, self.fallback)

    def run(self, plan: Plan, slices: Callable[[], list[GroupSlice]] = list) -> None:
        """Compile whatever the plan needs, and only then run its kernels and commit it.

        `slices` gives the plan's parameters. It is called only if one of torch's ops fails.
        """
        if plan.is_steady:
            return self._run_steady(plan)
        for _, reason in plan.leftovers:
            self.fall_back(f"{reason}, so the parameters concerned are updated one by one")
        write_backs = [
            pair
            for bucket in plan.buckets
            if bucket.copied
            for pair in bucket.make_uniform(_needs_row_major(bucket))
        ]
        in_stages, launches = self._compile(plan.buckets)

        def write() -> None:
            if plan.leftovers:  # First, since torch's step may still refuse them.
                update_leftovers([part for part, _ in plan.leftovers], plan.scaling)
            try:
                in_stages.run()
            except Exception as error:
                updated = in_stages.updated()
                for original, copy in write_backs:
                    original.copy_(copy)
                    updated |= {original.data_ptr()} if copy.data_ptr() in updated else set()
                commit_updated(plan, slices(), updated, error)
                raise
            for target, its_launches in launches.items():
                target.run(its_launches)
            plan.results = [in_stages.results(bucket, row) for _, _, bucket, row in plan.group_state]
            for original, copy in write_backs:
                original.copy_(copy)
            plan.commit()

        with named_range("update"):
            uninterrupted(write)

    def _run_steady(self, plan: Plan) -> None:
        """Run a steady plan. Its launches are reused if their targets reread addresses and scalars."""
        buckets, launches, self.last = self._steady
        if buckets is not plan.buckets:
            launches = self._compile(plan.buckets)[1]
            if all(target.rereads_buckets for target in launches):
                self._steady = plan.buckets, launches, self.last

        def write() -> None:
            for target, its_launches in launches.items():
                target.run(its_launches)
            plan.commit()

        with named_range("update"):
            uninterrupted(write)

    def _compile(self, buckets: list[Bucket]) -> tuple[StagedLaunches, dict[Target, list[Launch]]]:
        """Compile the buckets.

        Returns the stages that need torch's ops or other ranks, and all other launches.
        """
        whole = {bucket: bucket for bucket in buckets if self._is_whole(bucket)}
        is_one_kernel = len(buckets) == len(whole) <= 1
        joins = not is_one_kernel and self.target_for(buckets[0].device).joins_graphs
        join = (lambda rows: self._prepare_together([*rows, *whole])) if joins else None
        in_stages = StagedLaunches([b for b in buckets if b not in whole], self._prepare_stage, join)
        origins, last = {**in_stages.alone, **whole}, dict(in_stages.last)
        launches: dict[Target, list[Launch]] = {}
        for rows, origin in origins.items():
            prepare = self._prepare if rows in whole else self._prepare_stage
            target, launch = last[origin] = in_stages.joined.get(rows) or prepare(rows)
            launches.setdefault(target, []).append(launch)
        self.last = []
        for bucket in buckets:
            target, launch = last.get(bucket) or (self.target_for(bucket.device), Launch(list))
            if target.is_scanned and bucket.columns:
                self.addressable.setdefault(bucket.device, set()).add(bucket.key)
            # The route of one launch says little about a bucket that takes several.
            routes = in_stages.routes.get(bucket), None if bucket in in_stages.last else launch.route
            route = ", ".join(filter(None, routes))
            self.last.append(BucketReport.of(bucket, target.name, launch.kernel, route))
        return in_stages, launches

    def _prepare_together(self, buckets: list[Bucket]) -> dict[Bucket, tuple[Target, Launch]]:
        if not buckets or not (target := self.target_for(device := buckets[0].device)).joins_graphs:
            return {}
        fit = [b for b in buckets if b.device == device and (b.key, device) not in self._failed]
        joined = target.prepare_together(fit)
        self.compilations += sum(launch.compilations for launch in joined.values())
        return {bucket: (target, launch) for bucket, launch in joined.items()}

    def _is_whole(self, bucket: Bucket) -> bool:
        """Whether the bucket's target takes it as it is, without its being split into stages."""
        if not bucket.key.reduces:
            return True
        takes_whole = self.target_for(bucket.device).takes_whole_updates
        return takes_whole and bucket.placement is None and not spans_params(bucket.key, bucket.shapes)

    def _prepare_stage(self, bucket: Bucket) -> tuple[Target, Launch]:
        target, launch = self._prepare(bucket)
        if not target.takes_whole_updates:
            return target, launch
        self.fall_back(f"{target.name} takes an update in one piece, and this one has to run in stages")
        return self._eager, self._eager.prepare(bucket)

    def resolve(self, request: ScalingRequest, grads: list[Tensor]) -> GradScaling:
        """Read the gradients once, for clipping and the overflow check."""
        scaling = self._with_kernels(grads, lambda target: request.resolve_on(target, grads, self._norm))
        return scaling or request.resolve(grads, self.norm)

    def norm(self, grads: list[Tensor], order: float, inverse_scale: Tensor | None = None) -> Tensor:
        """A `LocalNorm` on the gradients' target."""
        if is_being_traced():
            return emit_norm(grads, order, inverse_scale)
        norm = self._with_kernels(grads, lambda target: self._norm.of(target, grads))
        return unscaled(torch_norm(grads, order) if norm is None else norm, inverse_scale)

    def _with_kernels(self, grads: list[Tensor], take_norm: Callable[[Target], Any]) -> Any:
        """Call `take_norm` on the gradients' target. None if that target leaves the norm to torch."""
        if not grads or is_being_traced() or (None, device := grads[0].device) in self._failed:
            return None
        target = self.target_for(device)
        try:
            return take_norm(target) if target.takes_addresses else None
        except TargetError as error:
            self._give_up(target, None, device, str(error), error)
            return None

    def _prepare(self, bucket: Bucket) -> tuple[Target, Launch]:
        known = bucket.key, bucket.device
        target = self.fallback if self._failed and known in self._failed else self.target_for(bucket.device)
        if target is self._eager and self.target == "auto" and bucket.device.type not in AUTOMATIC:
            self.fall_back(f"there is no target for {bucket.device.type} tensors")
        # The scan left the columns out, but this kernel has since fallen back to a target that needs them.
        if not (bucket.columns or target.takes_addresses):
            raise StalePlan
        try:
            launch = target.prepare(bucket)
        except (Warning, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Compilers fail in many ways. Nothing has been written yet.
            is_plain = isinstance(error, TargetError)
            cause = str(error) if is_plain else f"the {target.name} target failed: {summary(error)}"
            failed, target = target, self._give_up(target, *known, cause, error)
            if bucket.advance or not bucket.columns:
                raise StalePlan from error
            if failed.successor:
                return self._prepare(bucket)
            launch = target.prepare(bucket)
        self.compilations += launch.compilations
        return target, launch

    def _give_up(
        self, target: Target, key: KernelKey | None, device: torch.device, cause: str, error: Exception
    ) -> Target:
        """Replace a failed target, and return the replacement.

        Its successor takes the whole device. Without one, the fallback takes this kernel, or the norm if
        `key` is None.
        """
        if is_recording():  # Nothing else could be compiled and checked now.
            raise RuntimeError(f"A device graph cannot record this step: {cause}") from error
        if target.successor is not None:
            if self.strict and self.target == target.name:
                raise RuntimeError(
                    f"strict=True, and the {target.name} target cannot run: {cause}"
                ) from error
            self.note(f"using the {target.successor} target for {device}: {cause}")
            self.addressable.pop(device, None)
            return self._successors.setdefault(device, self._targets[target.successor])
        if self.fallback is self._eager:
            self.fall_back(cause, error)
        else:
            self._fallbacks.append(f"leaving a kernel to {self.fallback.name}: {cause}")
        self._failed.add((key, device))
        return self.fallback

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
        counts = merged(self.last), self.compilations, tuple(self._fallbacks)
        graphs = tuple(self.graphs), tuple(self.graph_breaks)
        return Report(self.target, *counts, is_disabled(), *graphs, *host_threads(self.last, self.threads))
