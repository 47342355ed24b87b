"""Folds the gradient multiply and the 16-bit cast into our step, under ZeRO-1 and ZeRO-2 with offload.

For each group the engine multiplies a flat gradient in place, steps, casts the master into a 16-bit buffer
and uploads that. It then zeroes the gradients, so nothing sees that they were never multiplied.
"""

from typing import Any

from torch import Tensor

from compiled_optim.frontends.one_pass import COPY_DTYPES, folded

# DeepSpeed 0.20.2 to 0.20.4.
RELIED_ON = {
    "step": 0x844172A3,
    "_optimizer_step": 0x0692B761,
    "unscale_and_clip_grads": 0x5EDF2A2D,
    "reset_cpu_buffers": 0x78331824,
}


class _Filled(Tensor):
    """A buffer that already holds its master's cast, so that a copy into it has nothing to do."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.copy_ and isinstance(args[0], cls):
            return args[0]
        return super().__torch_function__(function, types, args, kwargs)


def replacements(zero: Any) -> dict[str, Any]:
    unscale, step_group = zero.unscale_and_clip_grads, zero._optimizer_step
    buffers = list(zero.param_buffer_of_bit16_for_cpu_offload_groups)
    factors: list[Tensor] = []

    def learn_factor(grads: list[Tensor], total_norm: Any) -> None:
        """Find the engine's factor, with its rounding, by letting it unscale a tensor that holds 1."""
        factors.append(grads[0].new_ones(1))
        unscale([factors[-1]], total_norm)

    def step_and_copy(number: int) -> None:
        master, buffer = zero.single_partition_of_fp32_groups[number], buffers[number]
        copies = {master: buffer} if buffer.dtype in COPY_DTYPES else {}
        with folded(zero.optimizer, copies, factors.pop()):
            step_group(number)
        if copies:
            buffers[number] = buffer.as_subclass(_Filled)

    return {
        "unscale_and_clip_grads": learn_factor,
        "_optimizer_step": step_and_copy,
        "param_buffer_of_bit16_for_cpu_offload_groups": buffers,
    }
