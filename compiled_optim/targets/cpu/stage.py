"""The `cpu` target's code for a sequence of stages: a flat kernel for each, and tables for walk.h."""

import ctypes
import functools
from array import array
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

from torch.fx import Node

from compiled_optim.ir.kernel import Kernel, KernelKey
from compiled_optim.ir.stages import Extent, Grid
from compiled_optim.passes.analysis.nodes import op_name
from compiled_optim.passes.build import build_kernel
from compiled_optim.passes.kernel.stage_formula import Stage, Stages
from compiled_optim.targets.cpu.build import load_library
from compiled_optim.targets.cpu.source import Printer, code_block, header, may_reorder, type_of, with_runtime
from compiled_optim.targets.reductions import require_whole_blocks

# `Op` in stage.h.
_DIRECT, _SPREAD = 0, 1
_OPS = {"store": _DIRECT, "sum": 2, "max": 3}


class _StagePrinter(Printer):
    """It stores what the kernel returns, as if to further operands. Towards one number, it reduces itself."""

    def __init__(self, stages: Stages, stage: Stage, kernel: Kernel) -> None:
        super().__init__(kernel)
        results = dict(enumerate(zip(stage.results, kernel.result_nodes, strict=True), len(self._operands)))
        self._folded = {
            k: (result, node)
            for k, (result, node) in results.items()
            if result.op != "store" and stages.values[result.value].extent is Extent.TENSOR
        }
        self._stored = {k: node for k, (_, node) in results.items() if k not in self._folded}
        self._paired &= not results

    def function(self, name: str) -> list[str]:
        coefficients = self._coefficients()
        lines = [
            "void* const* tensors = walk->tensors;",
            "const int64_t begin = walk->begin, end = walk->end;",
        ]
        lines += self._open({**self._walked, **self._stored})
        for k, (result, node) in self._folded.items():
            of_magnitudes = (result.op, op_name(node), type_of(node).memory) == ("max", "abs", "float")
            lines.append(
                f"Reduction<{result.op.upper()}, {type_of(node).register}, {int(of_magnitudes)}> a{k};"
            )
        before = [
            f"{type_of(node).memory}* __restrict t{k} = is_tail ? o{k}.tail : o{k}.data;"
            for k, node in self._stored.items()
        ]
        lines += self._piece(before, [f"if (is_tail) o{k}.write_back();" for k in self._stored])
        for k, (_, node) in self._folded.items():
            lines.append(f"(({type_of(node).memory}*)tensors[{k}])[begin] = a{k}.result();")
        body = [*coefficients, "using namespace many;", *code_block("while (walk->next(walk))", lines)]
        function = code_block(f'extern "C" void {name}(const double* scalars, Walk* walk)', body)
        return code_block(f"namespace for_{name}", [self.blocks, header("operands.h"), *function])

    def _results(self, part: str, names: dict[Node, str]) -> list[str]:
        lines = [f"store(t{k} + i + {part} * LANES, {names[node]});" for k, node in self._stored.items()]
        for k, (result, node) in self._folded.items():
            term = names[node]
            if result.op == "sum":  # Spare lanes repeat an element, which only a sum must leave out.
                term = f"select(lane_numbers() + {part} * LANES < live, {term}, {type_of(node).register}{{}})"
            lines.append(f"a{k}.take({term});")
        return lines


def print_stages(stages: Stages, kernels: Sequence[Kernel]) -> str:
    printers = [_StagePrinter(stages, *pair) for pair in zip(stages.stages, kernels, strict=True)]
    functions = [line for index, printer in enumerate(printers) for line in printer.function(f"stage{index}")]
    widest = max(printer.widest for printer in printers)
    return "\n".join([with_runtime("pairs.h", widest), header("stage.h"), *functions, ""])


def walker_source() -> str:
    return "\n".join(map(header, ("runtime.h", "stage.h", "walk.h")))


@functools.cache
def _walker() -> ctypes.CDLL:
    library, pointer, count = load_library(walker_source()), ctypes.c_void_p, ctypes.c_int64
    library.measure.argtypes = pointer, count, pointer, pointer
    library.step.argtypes = pointer, count, pointer, ctypes.c_int, count, *[pointer] * 4
    library.measure.restype = library.step.restype = None
    return library


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _waits(stages: Stages) -> Iterator[bool]:
    """For each stage, whether it needs a reduction over the whole tensor that no stage has waited for yet."""
    pending, was_single = set[int](), False
    for stage in stages.stages:
        is_single = stage.domain is Extent.TENSOR  # It has one tile, so it cannot go along with others.
        yield (waits := is_single or was_single or not pending.isdisjoint(stage.numbers))
        pending, was_single = set(stage.writes) | (set() if waits else pending), is_single


class StageProgram:
    def __init__(self, key: KernelKey, stages: Stages) -> None:
        self._stages, self._tables = stages, list["array[int]"]()
        with ThreadPoolExecutor(1) as pool:
            walker = pool.submit(_walker)
            kernels = [build_kernel(stage.key) for stage in stages.stages]
            library = load_library(print_stages(stages, kernels), reorder=may_reorder(key))
        self._walker, self.kernel = walker.result(), max(kernels, key=lambda k: len(k.body.graph.nodes))
        described = [
            (_address(library[f"stage{index}"]), stage.domain, waits, *self._describe(key, stage, kernel))
            for index, (stage, kernel, waits) in enumerate(
                zip(stages.stages, kernels, _waits(stages), strict=True)
            )
        ]
        values = [(value.extent, value.dtype.itemsize) for value in stages.values]
        total = stages.stages[0].results[0].value if stages.is_joined else -1
        counts = len(described), len(values), stages.operand_count, key.scalar_count, total
        self._program = self._table(
            [*counts, self._table([*chain(*described)]), self._table([*chain(*values)])]
        )

    def _describe(self, key: KernelKey, stage: Stage, kernel: Kernel) -> tuple[int, ...]:
        operands, values = [stage.operands[index] for index in kernel.operands], self._stages.values
        uses = [(value, _DIRECT if values[value].extent is stage.domain else _SPREAD) for value in operands]
        uses += [(value, _OPS[op]) for op, value in stage.results]
        places = [*range(key.scalar_count), *(~value for value in stage.numbers)]
        scalars = [places[index] for index in kernel.scalars]
        return len(uses), len(scalars), self._table([*chain(*uses)]), self._table(scalars)

    def _table(self, numbers: list[int]) -> int:
        """The address of a copy that lives as long as this program."""
        self._tables.append(array("q", numbers))
        return self._tables[-1].buffer_info()[0]

    def measure(self, grids: Sequence[Grid]) -> tuple["array[int]", int, int]:
        """The grids as a table, the bytes that each thread needs for them, and the bytes that all share."""
        require_whole_blocks(self._stages, grids)
        table, needed = array("q", chain(*grids)), array("q", [0, 0])
        self._walker.measure(self._program, len(grids), table.buffer_info()[0], needed.buffer_info()[0])
        return table, needed[0], needed[1]

    def run(self, grids: "array[int]", threads: int, thread_bytes: int, memory: int, *tables: array) -> None:
        """`tables` are the addresses, the sets of scalars, and each row's set."""
        rows = len(grids) // 3, grids.buffer_info()[0]
        addresses = [table.buffer_info()[0] for table in tables]
        self._walker.step(self._program, *rows, threads, thread_bytes, memory, *addresses)
