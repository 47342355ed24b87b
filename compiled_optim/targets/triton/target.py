"""The `triton` target: two launches per kernel for any number of tensors, over a table of addresses."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.tensors import guard
from compiled_optim.ir import layout
from compiled_optim.ir.kernel import Scalar
from compiled_optim.targets.base import Bucket, Launch, Target, TargetError, summary
from compiled_optim.targets.triton.programs import NormProgram, NormRows, UpdateProgram
from compiled_optim.targets.triton.runtime import Queue
from compiled_optim.targets.triton.stage import StageProgram
from compiled_optim.targets.triton.tables import Tables
from compiled_optim.targets.triton.trial import try_kernel, try_norm

# Those that have passed their trial, by what they compute and their device.
PROGRAMS: dict[tuple[Any, ...], Any] = {}


class TritonTarget(Target):
    name = "triton"
    successor = "inductor"
    takes_addresses = advances_scalars = queues_launches = True

    def __init__(self, compiler_config: Any = None) -> None:
        super().__init__(compiler_config)
        self._tables: dict[tuple[Any, ...], Tables] = defaultdict(Tables)
        # The gradients that the norm last took, and a guard on their layouts.
        self._dense: tuple[NormRows, Callable[..., bool]] | None = None

    def prepare(self, bucket: Bucket) -> Launch:
        key = bucket.key, bucket.advance, bucket.device
        with Queue(bucket.device) as queue:
            program = PROGRAMS.get(key)
            if is_new := program is None:
                build = StageProgram if bucket.grids else UpdateProgram
                program = _proven(key, queue, build, try_kernel)
            run = program.bind(queue, self._tables[program, bucket.staged, bucket.grids[:1]], bucket)
        return Launch(run, program.kernel, int(is_new))

    def norm(self, grads: list[Tensor], order: float) -> Tensor:
        norm = torch.empty((), dtype=torch.float64, device=grads[0].device)
        return norm if self.norm_into(grads, _itself, (), [norm]) else super().norm(grads, order)

    def norm_into(
        self,
        grads: list[Tensor],
        finish: Callable[..., Any],
        scalars: Sequence[Scalar],
        outputs: list[Tensor],
    ) -> bool:
        device = grads[0].device
        if self._dense is None or len(grads) != len(self._dense[0].sizes) or not self._dense[1](*grads):
            if not any(map(Tensor.numel, grads)) or not all(
                g.device == device and not layout.why_unreachable((g,)) and layout.is_uniform((g,))
                for g in grads
            ):
                return False
            self._dense = NormRows(grads), guard(grads)
        if any(output.device != device for output in outputs):
            return False
        rows = self._dense[0].locate(grads)
        key = finish, len(scalars), tuple([output.dtype for output in outputs]), device
        with Queue(device) as queue:
            program = PROGRAMS.get(key) or _proven(key, queue, NormProgram, try_norm)
            program.run(queue, self._tables[program, False], rows, scalars, outputs)
        return True


def _itself(norm: Tensor) -> tuple[Tensor]:
    return (norm,)


def _proven(key: tuple[Any, ...], queue: Queue, build: Callable[..., Any], trial: Callable[..., None]) -> Any:
    """Compile a program for the device at the end of `key`, and compare it with eager there."""
    if queue.is_recording:
        raise TargetError("a new kernel cannot be checked while a graph is recorded: take a step before that")
    try:
        program = build(*key[:-1])
    except (TargetError, Warning, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise TargetError(f"the triton target failed: {summary(error)}") from error
    trial(program, queue, *key[:-1])
    return PROGRAMS.setdefault(key, program)
