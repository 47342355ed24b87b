"""Kernels for Ascend. Each is compared with eager torch on its device before it is trusted with a weight."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir.cann_ops import APPLY_ADAM_W, APPLY_MOMENTUM
from compiled_optim.ir.kernel import Kernel, KernelKey, positions_if
from compiled_optim.ir.whole_ops import spelled_out
from compiled_optim.passes import recognise_adam, recognise_momentum, reconcile_by_cast
from compiled_optim.passes.analysis.nodes import dtype_of, value_of
from compiled_optim.passes.build import build_kernel
from compiled_optim.passes.pipeline import ASCEND_KERNEL_PASSES, Pass
from compiled_optim.storage.bits import bits_of
from compiled_optim.targets.ascend.bridge import lower
from compiled_optim.targets.ascend.device import on_graph_device
from compiled_optim.targets.base import Bucket, TargetError, warn_of_failed_check
from compiled_optim.targets.examples import as_tensors
from compiled_optim.targets.trial import NPU_OUTLIERS, Trial

_CANN_NAMES = {APPLY_ADAM_W: "ApplyAdamW", APPLY_MOMENTUM: "ApplyMomentumD"}
_RECOGNISERS = (recognise_adam, recognise_momentum)


def ascend_kernel(update: KernelKey, device: torch.device, config: Any, plain_format: bool = True) -> Kernel:
    """The kernel with the fewest nodes that passes its check.

    Raises `TargetError` if none does, or if this process runs its graphs on another NPU.
    """
    errors: list[TargetError] = []
    has_tried_anew = False
    with on_graph_device(device):
        for kernel, remedy in _candidates(update, plain_format):
            trial = Trial(kernel, device, _name(update), NPU_OUTLIERS)
            has_tried_anew |= trial.is_new
            try:
                _check(trial, update, kernel, config)
            except TargetError as error:
                errors.append(error)
                continue
            if errors and has_tried_anew:
                warn_of_failed_check(errors[0], remedy)
            return kernel
    raise errors[-1]


@functools.cache
def _name(update: KernelKey) -> str:
    return f"the ascend kernel for {update}"


def _candidates(update: KernelKey, plain_format: bool) -> Iterator[tuple[Kernel, str]]:
    """Yields the best kernel, then simpler ones that avoid what CANN may get wrong, each with a note."""
    always = () if plain_format else _RECOGNISERS
    yield (best := _build(update, always)), ""
    # A compiler that fuses the cast with the comparison may leave the rounding out.
    casts = any(report.matches for report in best.reports if report.name == reconcile_by_cast.__name__)
    uncast = "Masters are compared with their weights in arithmetic, not by a cast"
    if casts:
        yield _build(update, (*always, reconcile_by_cast)), uncast
    if fused := [_CANN_NAMES[node.target] for node in best.body.graph.nodes if node.target in _CANN_NAMES]:
        unfused = f"Element-wise nodes run in place of {fused[0]}"
        yield _build(update, _RECOGNISERS), unfused
        if casts:
            yield _build(update, (*_RECOGNISERS, reconcile_by_cast)), f"{unfused}. {uncast}"


@functools.cache
def _build(update: KernelKey, left_out: tuple[Pass, ...]) -> Kernel:
    return build_kernel(update, tuple(apply for apply in ASCEND_KERNEL_PASSES if apply not in left_out))


@dataclasses.dataclass(frozen=True)
class _Storing:
    """A formula that stores what it would return in further operands."""

    key: KernelKey

    def __call__(self, *inputs: Tensor) -> None:
        first, end = self.key.scalar_count + len(self.key.dtypes), len(inputs) - self.key.positioned
        for target, result in zip(
            inputs[first:end], self.key.formula(*inputs[:first], *inputs[end:]), strict=True
        ):
            target.copy_(result)


def _check(trial: Trial, update: KernelKey, kernel: Kernel, config: Any) -> None:
    # A wrong element could hide in a sum or below a maximum, so results are compared before they are reduced.
    if trial.is_new and (results := [value_of(node).dtype for node in kernel.result_nodes]):
        dtypes = (*update.dtypes, *results)
        writes = (*update.writes, *range(len(update.dtypes), len(dtypes)))
        update = dataclasses.replace(update, formula=_Storing(update), dtypes=dtypes, writes=writes)
    trial.check(update, functools.partial(_bind, kernel, config))
    if _has_integers(kernel):
        shifts = _build(_SHIFTS, _RECOGNISERS)
        trial = Trial(shifts, trial.device, "the ascend kernel for integer shifts", is_exact=True)
        trial.check(_SHIFTS, functools.partial(_bind, shifts, config))


@functools.cache
def _has_integers(kernel: Kernel) -> bool:
    return any(dtype_of(node) == torch.int32 for node in kernel.body.graph.nodes)


def _shift(value: Tensor, low: Tensor, middle: Tensor, high: Tensor) -> None:
    for result, count in ((low, 3), (middle, 7), (high, 16)):
        result.copy_((bits_of(value) >> count) & 0x7FFF)


# Shifts get an exact check: a wrong one moves a weight by one step, which the float comparison must allow.
_SHIFTS = KernelKey(_shift, 0, (torch.float32, *[torch.int16] * 3), (1, 2, 3))


def _bind(kernel: Kernel, config: Any, bucket: Bucket) -> Callable[[], None]:
    """The kernel as a graph for a bucket of one row."""
    scalars = as_tensors(list(map(float, bucket.scalar_sets[0])))
    values = zip(
        kernel.prologue(*(scalars[i] for i in kernel.scalars)), kernel.coefficient_nodes, strict=True
    )
    row = [column[0] for column in bucket.columns]
    inputs = [value.to(bucket.device, value_of(node).dtype) for value, node in values]
    inputs += [row[index] for index in kernel.operands]

    def body(*tensors: Tensor) -> list[Tensor]:
        return spelled_out(kernel.body)(*tensors, *positions_if(kernel.positioned, tensors))

    graph = lower(body, inputs, config)

    def run() -> None:
        results = graph(*inputs)
        for target, result in zip(row[len(row) - len(kernel.result_nodes) :], results or (), strict=False):
            target.copy_(result)

    return run
