"""`step_and_copy`: a gradient factor, the step and a 16-bit copy of the weights, in one pass over memory."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.dynamo import untraced
from compiled_optim._torch.optimizer import has_hooks
from compiled_optim.frontends import wrappers
from compiled_optim.frontends.method import has_our_step
from compiled_optim.ir import layout
from compiled_optim.ir.spans import Span, byte_span, overlapping
from compiled_optim.state.groups import params_in
from compiled_optim.state.scalars import as_scalar
from compiled_optim.state.shards import is_sharded, local
from compiled_optim.state.spec import spec_of
from compiled_optim.state.validate import describe
from compiled_optim.step.emit import as_tensor
from compiled_optim.step.folding import Folded
from compiled_optim.step.stepper import stepper_of, steps_in_backward

COPY_DTYPES = (torch.bfloat16, torch.float16)


@untraced("step_and_copy runs between graphs")
def step_and_copy(
    optimizer: torch.optim.Optimizer,
    copies: Mapping[Tensor, Tensor],
    grad_factor: float | Tensor | None = None,
) -> None:
    """Take a step, and write each weight in `copies` into its 16-bit buffer. On a CPU, one kernel does both.

    Args:
        optimizer: one of our classes, or one of torch's after `compile_step`.
        copies: from fp32 weights to bf16 or fp16 tensors of the same shape. Each is up to date afterwards,
            even if its weight had no gradient or the step was skipped.
        grad_factor: the step sees each gradient times this. The gradients themselves stay as they are.

    Example:
        >>> copies = {p: torch.empty_like(p, dtype=torch.bfloat16) for p in model.parameters()}
        >>> co.step_and_copy(optimizer, copies, grad_factor=1 / 1024)
    """
    if wrappers.inside(optimizer) is not None or not has_our_step(optimizer):
        raise TypeError(
            f"step_and_copy needs our step, but {type(optimizer).__name__} has another. "
            "Use one of our classes, or call compile_step on one of torch's"
        )
    if steps_in_backward(optimizer):
        raise RuntimeError("Under step_in_backward, the weights are updated before step_and_copy is called")
    _check_copies(optimizer, copies)
    with folded(optimizer, copies, grad_factor):
        optimizer.step()


@contextlib.contextmanager
def folded(optimizer: Any, copies: Mapping[Tensor, Tensor], grad_factor: Any) -> Iterator[None]:
    """A context in which the step applies `grad_factor`. On exit, `copies` are up to date."""
    factor = None if grad_factor is None else as_tensor(as_scalar("grad_factor", grad_factor))
    # A hook may change the weights after the kernel has copied them.
    extras, stepper = Folded(factor, {} if has_hooks(optimizer) else dict(copies)), stepper_of(optimizer)
    stepper.folded = extras
    try:
        yield
    finally:
        stepper.folded = None
        with torch.no_grad():  # Also after an interrupt, which may come when the step has been taken.
            for weight in (weight for weight in copies if weight not in extras.copied):
                copies[weight].copy_(weight)


def _check_copies(optimizer: Any, copies: Mapping[Tensor, Tensor]) -> None:
    if not isinstance(copies, Mapping):
        raise TypeError(f"copies must map weights to buffers, but is a {type(copies).__name__}")
    groups = optimizer.param_groups
    params = set(params_in(groups))
    for weight, buffer in copies.items():
        if weight not in params:
            raise ValueError("A key of copies is not one of the optimizer's parameters")
        if problem := _why_no_copy(weight, buffer):
            raise ValueError(f"{describe(groups, weight)}: {problem}")
    states = [
        value for state in optimizer.state.values() if isinstance(state, dict) for value in state.values()
    ]
    stepped = [
        value for value in (*params, *spec_of(optimizer).grads(groups), *states) if isinstance(value, Tensor)
    ]
    for device in {buffer.device for buffer in copies.values()}:
        spans = [span for tensor in stepped for span in _span(tensor, device, None)]
        spans += [span for weight, buffer in copies.items() for span in _span(buffer, device, weight)]
        for weight in (weight for weight in overlapping(spans) if weight is not None):
            raise ValueError(
                f"{describe(groups, weight)}: its buffer shares memory with another tensor of the step"
            )


def _why_no_copy(weight: Tensor, buffer: Any) -> str | None:
    if weight.dtype != torch.float32:
        return f"only fp32 weights are copied, but it is {weight.dtype}"
    if not isinstance(buffer, Tensor) or buffer.dtype not in COPY_DTYPES:
        return f"its buffer must be a bf16 or fp16 tensor, but is {getattr(buffer, 'dtype', type(buffer))}"
    if buffer.shape != weight.shape:
        return f"its buffer has shape {tuple(buffer.shape)}, but it has {tuple(weight.shape)}"
    if is_sharded(buffer) != is_sharded(weight):
        return "only one of it and its buffer is a DTensor"
    if layout.repeats_elements(local(buffer)):
        return "its buffer is an expanded tensor, whose elements share memory"
    layout.refuse_freed([local(buffer)], [local(buffer).data_ptr()])
    return None


def _span(tensor: Tensor, device: torch.device, weight: Tensor | None) -> list[Span[Tensor | None]]:
    """A tensor's byte range if it is on `device`. It counts as written if it is the buffer of `weight`."""
    tensor = local(tensor)
    if tensor.device != device or (weight is None and tensor.layout != torch.strided):
        return []
    return [Span(tensor.data_ptr(), tensor.data_ptr() + byte_span(tensor), weight is not None, weight)]
