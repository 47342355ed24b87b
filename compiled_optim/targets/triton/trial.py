"""What the first-use check gives each kind of Triton program."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir.kernel import Advance, KernelKey
from compiled_optim.ir.ops import FLOATS
from compiled_optim.targets.examples import as_tensors, sample
from compiled_optim.targets.extremes import finite_factors, overflowing_factors
from compiled_optim.targets.trial import Trial
from compiled_optim.targets.triton.programs import NormProgram, NormRows, UpdateProgram
from compiled_optim.targets.triton.runtime import Queue
from compiled_optim.targets.triton.source import BLOCK, NORM_BLOCK
from compiled_optim.targets.triton.stage import StageProgram
from compiled_optim.targets.triton.tables import Tables

# A whole block with a tail, and a misaligned view.
_ROWS = (slice(0, BLOCK + 37), slice(BLOCK + 49, BLOCK + 150))


def try_kernel(
    program: UpdateProgram | StageProgram, queue: Queue, key: KernelKey, advance: Advance | None
) -> None:
    trial = Trial(program, queue.device, f"the triton kernel for {key}")
    trial.check(key, partial(program.bind, queue, Tables()), _ROWS, advance)


def try_norm(
    program: NormProgram, queue: Queue, finish: Callable[..., Any], count: int, dtypes: Sequence[torch.dtype]
) -> None:
    def pairs() -> Iterable[tuple[Tensor, Tensor]]:
        generator = torch.Generator().manual_seed(0)
        samples = [sample(dtype, BLOCK + 9, True, generator) for dtype in FLOATS]
        yield from pairs_of([*samples, sample(torch.float32, NORM_BLOCK + 9, True, generator)])
        # One kind at a time, since the largest would hide the others.
        limits, few = torch.finfo(torch.float32), sample(torch.float32, 99, True, generator)
        for factor in (*finite_factors(limits), *overflowing_factors(limits)):
            yield from pairs_of([few * factor])

    def pairs_of(samples: list[Tensor]) -> Iterable[tuple[Tensor, Tensor]]:
        tensors = [*(grad.to(queue.device) for grad in samples), samples[0].to(queue.device)[1:99]]
        norm = torch.cat([grad.double() for grad in (*samples, samples[0][1:99])]).norm()
        values = [0.25 * (index + 1) for index in range(count)]
        outputs = [torch.full((), -1, dtype=dtype, device=queue.device) for dtype in dtypes]
        rows = NormRows(tensors).locate(tensors)
        program.run(queue, Tables(), rows, as_tensors(values, queue.device), outputs)
        return zip(outputs, finish(norm, *as_tensors(values)), strict=True)

    Trial(program, queue.device, "the triton kernel for the gradient norm").compare(pairs)
