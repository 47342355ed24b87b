"""Kernels for Ascend. Each is compared with eager torch on its device before it is trusted with a weight."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.tracing import isolated
from compiled_optim.ir.cann_ops import APPLY_ADAM_W, APPLY_MOMENTUM
from compiled_optim.ir.kernel import Kernel, KernelKey, positions
from compiled_optim.ir.whole_ops import spelled_out
from compiled_optim.passes import recognise_adam, recognise_momentum
from compiled_optim.passes.analysis.nodes import dtype_of, value_of
from compiled_optim.passes.build import build_kernel
from compiled_optim.passes.pipeline import ASCEND_KERNEL_PASSES
from compiled_optim.storage.bits import bits_of
from compiled_optim.targets import trial
from compiled_optim.targets.ascend.bridge import lower
from compiled_optim.targets.base import FallbackWarning, TargetError, summary

_CANN_NAMES = {APPLY_ADAM_W: "ApplyAdamW", APPLY_MOMENTUM: "ApplyMomentumD"}
_RECOGNISERS = (recognise_adam, recognise_momentum)

# Why a kernel must not be used on a device, or None.
verdicts: dict[tuple[Kernel, torch.device], str | None] = {}


def ascend_kernel(update: KernelKey, device: torch.device, config: Any, plain_format: bool = True) -> Kernel:
    """With a fused CANN op if that passes its check. Raises `TargetError` if nothing does."""
    kernel = _build(update, plain_format)
    is_new = (kernel, device) not in verdicts
    problem = _problem(update, kernel, device, config)
    if problem and (
        fused := [_CANN_NAMES[n.target] for n in kernel.body.graph.nodes if n.target in _CANN_NAMES]
    ):
        if is_new:
            message = f"{fused[0]} failed its check on {device}: {problem}. Its chains stay element-wise."
            warnings.warn(message, FallbackWarning, stacklevel=2)
        return ascend_kernel(update, device, config, plain_format=False)
    if not problem and any(dtype_of(node) == torch.int32 for node in kernel.body.graph.nodes):
        problem = _problem(_SHIFTS, _build(_SHIFTS, False), device, config)
    if problem:
        raise TargetError(f"the ascend kernel for {update} failed its check on {device}: {problem}")
    return kernel


def _shift(value: Tensor, low: Tensor, middle: Tensor, high: Tensor) -> None:
    for result, count in ((low, 3), (middle, 7), (high, 16)):
        result.copy_((bits_of(value) >> count) & 0x7FFF)


# A shift that is slightly off moves a weight to its neighbour, which a comparison of floats has to allow.
_SHIFTS = KernelKey(_shift, 0, (torch.float32, *[torch.int16] * 3), (1, 2, 3))


@functools.cache
def _build(update: KernelKey, fuses: bool) -> Kernel:
    return build_kernel(
        update, tuple(own for own in ASCEND_KERNEL_PASSES if fuses or own not in _RECOGNISERS)
    )


def _problem(update: KernelKey, kernel: Kernel, device: torch.device, config: Any) -> str | None:
    # Meta tensors have no values to get wrong.
    if (kernel, device) not in verdicts and device.type != "meta":
        try:
            with isolated(), torch.no_grad():
                verdicts[kernel, device] = _compare_with_eager(update, kernel, device, config)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # An op that torchair or this CANN cannot compile.
            verdicts[kernel, device] = summary(error)
    return verdicts.get((kernel, device))


def _compare_with_eager(update: KernelKey, kernel: Kernel, device: torch.device, config: Any) -> str | None:
    scalars = trial.as_tensors(trial.example_scalars(update, update.scalar_count))
    expected = trial.example_operands(update, trial.SIZE)
    found = [tensor.to(device, copy=True) for tensor in expected]
    values = zip(
        kernel.prologue(*(scalars[i] for i in kernel.scalars)), kernel.coefficient_nodes, strict=True
    )
    inputs = [value.to(device, value_of(node).dtype) for value, node in values]
    inputs += [found[index] for index in kernel.operands]

    def body(*tensors: Tensor) -> Any:
        where = [positions(max(tensors, key=Tensor.numel))] if kernel.positioned else []
        return spelled_out(kernel.body)(*tensors, *where)

    found += lower(body, inputs, config)(*inputs)[: len(kernel.result_nodes)]
    results = update.formula(*scalars, *expected, *([positions(expected[0])] if update.positioned else []))
    pairs = list(zip(found, [*expected, *(results or ())], strict=True))
    if update is _SHIFTS:
        return (
            None if all(torch.equal(own.cpu(), wanted) for own, wanted in pairs) else "its shifts are inexact"
        )
    return (
        None
        if all(trial.agree(*pair, trial.NPU_OUTLIERS) for pair in pairs)
        else "it differs from eager torch"
    )
