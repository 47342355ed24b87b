"""The `triton` target: two launches per kernel for any number of tensors, over a table of addresses."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch

from compiled_optim.targets.base import Bucket, Launch, Target, TargetError, summary
from compiled_optim.targets.trial import Trial
from compiled_optim.targets.triton.programs import UpdateProgram
from compiled_optim.targets.triton.runtime import Queue
from compiled_optim.targets.triton.source import BLOCK
from compiled_optim.targets.triton.stage import StageProgram
from compiled_optim.targets.triton.tables import Tables

# A whole block with a tail, and a misaligned view.
_TRIAL_ROWS = (slice(0, BLOCK + 37), slice(BLOCK + 49, BLOCK + 150))
# The programs that have passed their first-use check, by what they compute and their device.
PROGRAMS: dict[tuple[Any, ...], Any] = {}


class TritonTarget(Target):
    name = "triton"
    successor = "inductor"
    takes_addresses = advances_scalars = queues_launches = True

    def __init__(self, compiler_config: Any = None) -> None:
        super().__init__(compiler_config)
        self._tables: dict[tuple[Any, ...], Tables] = defaultdict(Tables)

    def prepare(self, bucket: Bucket) -> Launch:
        key = bucket.key, bucket.advance, bucket.device
        with Queue(bucket.device) as queue:
            program = PROGRAMS.get(key)
            if is_new := program is None:
                program = PROGRAMS.setdefault(key, _proven(bucket, queue))
            run = program.bind(queue, self._tables[program, bucket.copied, bucket.grids[:1]], bucket)
        return Launch(run, program.kernel, int(is_new))


def _proven(bucket: Bucket, queue: Queue) -> UpdateProgram | StageProgram:
    """Compile the bucket's program for its device, and compare it with eager there."""
    if queue.is_recording:
        raise TargetError("a new kernel cannot be checked while a graph is recorded: take a step before that")
    try:
        program = (StageProgram if bucket.grids else UpdateProgram)(bucket.key, bucket.advance)
    except (TargetError, Warning, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise TargetError(f"the triton target failed: {summary(error)}") from error
    try_kernel(program, queue, bucket)
    return program


def try_kernel(program: UpdateProgram | StageProgram, queue: Queue, bucket: Bucket) -> None:
    trial = Trial(program, queue.device, f"the triton kernel for {bucket.key}")
    trial.check(bucket.key, partial(program.bind, queue, Tables()), _TRIAL_ROWS, bucket.advance)
