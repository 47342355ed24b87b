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
    """Prints one stage. Its results are stored like further operands, unless it reduces them itself.

    A stage that has values for rows or columns gets a second loop, which goes by rows. See `Walk` in stage.h.
    """

    def __init__(self, stages: Stages, stage: Stage, kernel: Kernel) -> None:
        super().__init__(kernel)
        pairs = zip(stage.results, kernel.result_nodes, strict=True)
        self._returned = {k: (result.op, node) for k, (result, node) in enumerate(pairs, len(self._operands))}
        values = [*(stage.operands[index] for index in kernel.operands), *(r.value for r in stage.results)]
        self._extents = [stages.values[value].extent for value in values]
        self._walks_rows = stage.domain is Extent.ELEMENT and stages.walks_rows(stage)
        self._paired &= not stage.results
        self._is_by_rows = False

    def function(self, name: str) -> list[str]:
        body = [*self._coefficients(), "using namespace many;", "void* const* tensors = walk->tensors;"]
        bounds = "const int64_t begin = walk->begin, end = walk->end;"
        body += code_block("while (!walk->rows && walk->next(walk))", [bounds, *self._span()])
        if self._walks_rows:
            self._is_by_rows = True
            self._walked = {k: node for k, node in self._walked.items() if not self._is_one_number(k)}
            body.append("const int64_t first = walk->begin, columns = walk->end - first, rows = walk->rows;")
            bounds = "const int64_t begin = first + row * columns, end = begin + columns;"
            body += code_block("for (int64_t row = 0; row < rows; ++row)", [bounds, *self._span()])
        function = code_block(f'extern "C" void {name}(const double* scalars, Walk* walk)', body)
        return code_block(f"namespace for_{name}", [self.blocks, header("operands.h"), *function])

    def _is_one_number(self, k: int) -> bool:
        """Whether an operand, or a result once it is reduced, has one number for a whole span."""
        if self._is_by_rows:
            return self._extents[k] <= Extent.ROW
        return k in self._returned and self._returned[k][0] != "store" and self._extents[k] is Extent.TENSOR

    def _is_for_columns(self, k: int) -> bool:
        return self._is_by_rows and self._extents[k] is Extent.COLUMN

    def _span(self) -> list[str]:
        """The work from `begin` to `end`, which is a piece or a row."""
        stored = {k: node for k, (_, node) in self._returned.items() if not self._is_one_number(k)}
        lines, before, last = self._open({**self._walked, **stored}), [], []
        for k, node in stored.items():
            tail = "padded()" if self._is_for_columns(k) else "tail"
            before.append(f"{type_of(node).memory}* __restrict t{k} = is_tail ? o{k}.{tail} : o{k}.data;")
        for k, node in enumerate(self._operands):
            if self._is_one_number(k):
                register, place = type_of(node).register, "row" if self._extents[k] is Extent.ROW else "0"
                number = f"(({type_of(node).memory}*)tensors[{k}])[{place}]"
                lines.append(f"const {register} n{k} = splat<{register}>({number});")
        for k, (op, node) in self._returned.items():
            if k in stored:
                continue
            of_magnitudes = (op, op_name(node), type_of(node).memory) == ("max", "abs", "float")
            lines.append(f"Reduction<{op.upper()}, {type_of(node).register}, {int(of_magnitudes)}> a{k};")
            if self._is_by_rows and self._extents[k] is not Extent.ROW:
                total = f"*(double*)tensors[{k}]"
                last.append(f"{total} = joined<{op.upper()}, double>({total}, a{k}.result());")
            else:
                place = "row" if self._is_by_rows else "begin"
                last.append(f"(({type_of(node).memory}*)tensors[{k}])[{place}] = a{k}.result();")
        return [*lines, *self._piece(before, [f"if (is_tail) o{k}.write_back();" for k in stored]), *last]

    def _bounds(self, k: int) -> str:
        return "0, columns" if self._is_for_columns(k) else super()._bounds(k)

    def _load(self, k: int, node: Node, part: str) -> str:
        return f"n{k}" if self._is_one_number(k) else super()._load(k, node, part)

    def _results(self, part: str, names: dict[Node, str]) -> list[str]:
        lines = []
        for k, (op, node) in self._returned.items():
            term, place, register = names[node], f"t{k} + i + {part} * LANES", type_of(node).register
            if self._is_for_columns(k):
                lines.append(f"store({place}, joined<{op.upper()}>(load<{register}>({place}), {term}));")
            elif not self._is_one_number(k):
                lines.append(f"store({place}, {term});")
            elif op == "sum":  # Spare lanes repeat an element, which only a sum must leave out.
                lines.append(
                    f"a{k}.take(select(lane_numbers() + {part} * LANES < live, {term}, {register}{{}}));"
                )
            else:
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
