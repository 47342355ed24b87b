"""The compiled functions of a sequence of stages, and their launches for tensors of any shapes."""

import functools
from array import array
from collections.abc import Callable
from typing import Any

import torch

from compiled_optim.ir.kernel import Advance, KernelKey
from compiled_optim.passes.kernel.stage_formula import stages_of
from compiled_optim.targets.base import Bucket
from compiled_optim.targets.triton.runtime import Function, Queue, load_source
from compiled_optim.targets.triton.source import THREADS
from compiled_optim.targets.triton.stage_layout import lay_out
from compiled_optim.targets.triton.stage_source import StagePrinter
from compiled_optim.targets.triton.tables import Tables

_I32, _I64 = torch.int32, torch.int64


class StageProgram:
    """At most two launches for each stage. A stage on one number per tensor is part of a prologue."""

    def __init__(self, key: KernelKey, advance: Advance | None) -> None:
        stages = stages_of(key)
        assert stages is not None
        printer = StagePrinter(key, stages, advance)
        code = vars(load_source(printer.source()))
        self.kernel = max(printer.kernels, key=lambda kernel: len(kernel.body.graph.nodes))
        self._launches = [
            (Function(code[name], THREADS, _I64, _I64, 2, _I32, 2, _I64, _I64), index, is_body)
            for name, index, is_body in printer.launches
        ]
        self._is_joined = stages.is_joined
        coefficients = max(len(kernel.coefficient_nodes) for kernel in printer.kernels)
        self._layout = functools.lru_cache(64)(lambda grids: lay_out(stages, grids, coefficients))

    def bind(self, queue: Queue, tables: Tables, bucket: Bucket) -> Callable[[], None]:
        rows, layout, held = len(bucket.grids), self._layout(bucket.grids), list[Any]()
        columns = array("q", bucket.set_of_row), bucket.addresses, bucket.cells
        table = tables.copy_of(queue, "table", b"".join(columns))
        places = tables.copy_of(queue, "layout", layout.table)
        row_of_program = tables.copy_of(queue, "blocks", layout.row_of_program, _I32)
        scalars, work = tables.scalars(queue, bucket.scalar_sets, held), queue.empty(layout.workspace, _I64)
        launches = []
        for function, index, is_body in self._launches:
            span = layout.bodies[index] if is_body else layout.finishers[index] if index >= 0 else range(0)
            arguments = table, places, rows, row_of_program, span.start, scalars, work
            tensors = 0 if is_body else 1 if self._is_joined else rows
            launches.append(function.bind(queue, len(span) + tensors, *arguments))
        return functools.partial(queue.launch, launches, held)
