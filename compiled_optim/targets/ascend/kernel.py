"""Kernels for Ascend, using only those fused CANN ops that have been seen to work on this device."""

import functools
import warnings
from typing import Any

import torch

from compiled_optim._torch.tracing import isolated
from compiled_optim.ir.cann_ops import APPLY_ADAM_W, APPLY_MOMENTUM, OVERWRITES
from compiled_optim.ir.kernel import Kernel, KernelKey
from compiled_optim.passes import recognise_adam, recognise_momentum
from compiled_optim.passes.build import build_kernel
from compiled_optim.passes.pipeline import ASCEND_KERNEL_PASSES
from compiled_optim.targets.ascend.bridge import lower
from compiled_optim.targets.base import FallbackWarning, summary

_RECOGNISERS = {APPLY_ADAM_W: recognise_adam, APPLY_MOMENTUM: recognise_momentum}
_CANN_NAMES = {APPLY_ADAM_W: "ApplyAdamW", APPLY_MOMENTUM: "ApplyMomentumD"}
# Large and unequal, so that any two operands swapped or any term missing shows.
_PROBE_SCALARS = {APPLY_ADAM_W: (0.3, 0.4, 0.8, 0.6, 0.2), APPLY_MOMENTUM: (0.3, 0.7)}

# By (op, options, device): why the op must not be used, or None.
verdicts: dict[tuple[Any, tuple[Any, ...], torch.device], str | None] = {}


def ascend_kernel(update: KernelKey, device: torch.device, config: Any, plain_format: bool = True) -> Kernel:
    excluded = set() if plain_format else set(_RECOGNISERS.values())
    kernel = _without(update, frozenset(excluded))
    for node in kernel.body.graph.nodes:
        if node.target in _RECOGNISERS:
            options = tuple(argument for argument in node.args if isinstance(argument, bool))
            if _problem(node.target, options, device, config):
                excluded.add(_RECOGNISERS[node.target])
    return _without(update, frozenset(excluded))


@functools.cache
def _without(update: KernelKey, excluded: frozenset[Any]) -> Kernel:
    return build_kernel(update, tuple(apply for apply in ASCEND_KERNEL_PASSES if apply not in excluded))


def _problem(op: Any, options: tuple[Any, ...], device: torch.device, config: Any) -> str | None:
    key = (op, options, device)
    if key not in verdicts and device.type != "meta":  # Meta tensors have no values to get wrong.
        try:
            _compare_with_eager(op, options, device, config)
            verdicts[key] = None
        except Exception as error:  # A mismatch, or an op that this CANN cannot compile.
            verdicts[key] = f"{_CANN_NAMES[op]} failed its check on {device}: {summary(error)}"
            warnings.warn(f"{verdicts[key]} Its chains stay element-wise.", FallbackWarning, stacklevel=2)
    return verdicts.get(key)


def _compare_with_eager(op: Any, options: tuple[Any, ...], device: torch.device, config: Any) -> None:
    written = OVERWRITES[op]

    def apply(*inputs: torch.Tensor) -> None:
        for tensor, result in zip(inputs, op(*inputs, *options), strict=False):
            tensor.copy_(result)

    with isolated():
        generator = torch.Generator().manual_seed(0)
        expected = [torch.rand(1027, generator=generator, dtype=torch.float32) for _ in range(written + 1)]
        expected[written] -= 0.5
        expected += [torch.tensor(value, dtype=torch.float32) for value in _PROBE_SCALARS[op]]
        actual = [tensor.to(device, copy=True) for tensor in expected]
        lower(apply, actual, config)(*actual)
        apply(*expected)
        torch.testing.assert_close([tensor.cpu() for tensor in actual], expected, rtol=1e-5, atol=1e-5)
