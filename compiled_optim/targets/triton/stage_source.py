"""Prints a sequence of stages as two Triton functions for each.

A body leaves partial results, with no atomic add, so a sum is the same on every run. The next prologue
finishes them. It has a program for each tensor, which also works out the coefficients, and more for rows
and columns. A stage on one number per tensor has no body: that program runs it too.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import Node

from compiled_optim.ir import whole_ops
from compiled_optim.ir.kernel import Advance, KernelKey
from compiled_optim.ir.stages import Extent, Result
from compiled_optim.passes.analysis.nodes import dtype_of, op_name
from compiled_optim.passes.build import build_kernel, build_scalar_graph
from compiled_optim.passes.kernel.stage_formula import Stages
from compiled_optim.targets.triton.expressions import TYPES, Printer, block, function, joined, module, reduced
from compiled_optim.targets.triton.source import BLOCK, THREADS, load_coefficients, store_coefficients
from compiled_optim.targets.triton.stage_layout import (
    HEIGHT,
    SMALL_MATRIX,
    WIDTH,
    fields_of,
    is_tiled,
    span_of,
)

# `table` has each row's set of scalars, its operands' addresses and those of its cells.
_PARAMETERS = "table", "layout", "rows", "row_of_program", "first_program", "scalars", "work"
# Each extent's index for the elements `at`. A line is a row, counted through all matrices.
_INDEX = {Extent.MATRIX: "matrix{0}", Extent.ROW: "line{0}", Extent.COLUMN: "matrix{0} * columns + column{0}"}
# Whole blocks, and then the rest. That has one element a thread, or it would set the kernel's register count.
_WALKS = ("_whole", BLOCK), ("_part", THREADS)


class StagePrinter:
    def __init__(self, key: KernelKey, stages: Stages, advance: Advance | None) -> None:
        self._key, self._stages, self._advance, self._fields = key, stages, advance, fields_of(stages)
        self.kernels = [build_kernel(stage.key) for stage in stages.stages]
        # In the order of their launches: each function's name, the stage that it is the body of or
        # finishes (-1 for none), and whether it is a body.
        self.launches: list[tuple[str, int, bool]] = []

    def source(self) -> str:
        stages, functions = self._stages.stages, []
        bodies = [index for index, stage in enumerate(stages) if stage.domain is not Extent.TENSOR]
        # For each prologue, by the body that follows it: the stages whose work on numbers it does.
        work: dict[int, list[int]] = {body: [] for body in (*bodies, len(stages))}
        before = -1
        for index, stage in enumerate(stages):
            after = next(body for body in work if body >= index)
            waits = before < 0 or work[after] or not set(stages[before].writes).isdisjoint(stage.reads)
            work[after if waits or index == after else before].append(index)
            before = index if index == after else before
        last = max(body for body in work if work[body])
        for before, body in zip((-1, *bodies), work, strict=True):
            advances = self._advance is not None and body == last
            is_idle = all(index == body and not self.kernels[index].coefficient_nodes for index in work[body])
            if advances or self._reductions(before) or not is_idle:
                self.launches.append((f"prologue{body}", before, False))
                lines = self._prologue(before, work[body], advances)
                functions.append(function(f"prologue{body}", _PARAMETERS, lines))
            if body < len(stages):
                self.launches.append((f"body{body}", body, True))
                functions.append(function(f"body{body}", _PARAMETERS, self._body(body)))
        return module(*functions, uses=("functions", "squares"))

    def _reductions(self, index: int) -> list[Result]:
        return [
            result for result in self._stages.stages[index].results if result.op != "store" and index >= 0
        ]

    def _field(self, *name: Hashable) -> str:
        return f"tl.load(layout + {self._fields.index(name if name[1:] else name[0])} * rows + index)"

    def _address(self, value: int) -> str:
        if value < self._stages.operand_count:
            return f"tl.load(table + {1 + value} * rows + index)"
        return f"(work + {self._field('value', value)}).to(tl.int64)"

    def _pointer(self, value: int, address: str | None = None) -> str:
        return TYPES[self._stages.values[value].dtype].pointer(address or self._address(value))

    def _partials(self, value: int) -> str:
        return self._pointer(value, f"work + {self._field('partials', value)}")

    def _grid(self, index: int) -> list[str]:
        """The sizes of a stage's domain. A stage over rows sees those of a matrix side by side."""
        sizes = {name: self._field(name) for name in ("matrices", "rows", "columns")}
        domain, one = self._stages.stages[index].domain, "tl.full([], 1, tl.int64)"
        columns = {Extent.ELEMENT: "columns", Extent.COLUMN: "columns", Extent.ROW: "rows"}.get(domain)
        return [
            f"matrices = {one if domain is Extent.TENSOR else sizes['matrices']}",
            f"height = {sizes['rows'] if domain is Extent.ELEMENT else one}",
            f"columns = {sizes[columns] if columns else one}",
            f"row_tiles = (height + {HEIGHT - 1}) // {HEIGHT}",
            f"column_tiles = (columns + {WIDTH - 1}) // {WIDTH}",
        ]

    def _prologue(self, before: int, work: list[int], advances: bool) -> list[str]:
        printer, values = Printer("[1]"), self._stages.values
        printer.lines += ["index = tl.program_id(0)", "one = tl.arange(0, 1)"]
        others = []
        for result in self._reductions(before):
            if values[result.value].extent is not Extent.TENSOR:
                others.append(result)
                continue
            parts = printer.let(self._field("programs", before))
            total = self._total(printer, result, parts, f"tl.arange(0, {BLOCK})", f"[{BLOCK}]", "{0}", "True")
            memory = TYPES[values[result.value].dtype].memory
            printer.lines.append(
                f"tl.store({self._pointer(result.value)} + one, {total}.to({memory}) + 0 * one)"
            )
        self._work_on_numbers(printer, work, advances)
        for_tensor = printer.take()
        if not others:
            return for_tensor
        printer.lines += [
            "program = tl.program_id(0) - rows",
            "index = tl.load(row_of_program + first_program + program)",
        ]
        printer.lines += self._grid(before)
        first = self._field("first finisher", before)
        printer.lines.append(f"at = (program - {first}) * {WIDTH} + tl.arange(0, {WIDTH})")
        for result in others:
            outputs, parts, place = {
                Extent.MATRIX: ("matrices", "row_tiles * column_tiles", "at[None, :] * {1} + {0}"),
                Extent.ROW: ("matrices * height", "column_tiles", "at[None, :] * {1} + {0}"),
                Extent.COLUMN: (
                    "matrices * columns",
                    "row_tiles",
                    "(at // columns * {1} * columns + at % columns)[None, :] + {0} * columns",
                ),
            }[values[result.value].extent]
            live, parts = printer.let(f"at < {outputs}"), printer.let(parts)
            lanes, shape = f"tl.arange(0, {HEIGHT})[:, None]", f"[{HEIGHT}, {WIDTH}]"
            total = self._total(printer, result, parts, lanes, shape, place, f"{live}[None, :]")
            memory = TYPES[values[result.value].dtype].memory
            printer.lines.append(
                f"tl.store({self._pointer(result.value)} + at, {total}.to({memory}), {live})"
            )
        return [*block("if tl.program_id(0) < rows", for_tensor), *block("else", printer.take())]

    def _total(
        self, printer: Printer, result: Result, parts: str, lanes: str, shape: str, place: str, live: str
    ) -> str:
        """Joins partial results in fp64 along the first axis. `place` gets a part's number and `parts`."""
        first, done = printer.let(self._partials(result.value)), printer.let(f"{parts} * 0")
        total = printer.let(f"tl.full({shape}, float('{result.identity}'), tl.float64)")
        part = f"({done} + {lanes})"
        mask = f"{part} < {parts}" if live == "True" else f"({part} < {parts}) & {live}"
        identity = f"float('{result.identity}')"
        load = f"tl.load({first} + {place.format(part, parts)}, {mask}, {identity}).to(tl.float64)"
        step = f"{done} += {BLOCK if live == 'True' else HEIGHT}"
        printer.lines += block(f"while {done} < {parts}", [f"{total} = {joined(result, total, load)}", step])
        return printer.let(reduced(result, total, 0))

    def _work_on_numbers(self, printer: Printer, work: list[int], advances: bool) -> None:
        """Each stage's coefficients, and all of a stage that has no body. Barriers order loads and stores."""
        advance, given = self._advance, self._key.scalar_count
        printer.lines.append(f"given = scalars + tl.load(table + index) * {2 * given} + one")
        cells, scalars = {}, {}
        for column, (position, dtype) in enumerate(
            advance.cells if advance else (), 1 + len(self._key.dtypes)
        ):
            address = f"tl.load(table + {column} * rows + index)"
            cells[position] = printer.let(f"{TYPES[dtype].pointer(address)} + one"), TYPES[dtype].memory
            scalars[position] = printer.let(f"tl.load({cells[position][0]}).to(tl.float64)")
        read = [position for index in work for position in self.kernels[index].scalars if position < given]
        for position in range(given) if advances else read:
            if position not in scalars:
                scalars[position] = printer.let(
                    f"read_scalar(given + {position}, given + {given + position}, one == 0)"
                )
        for index in work:
            stage, kernel = self._stages.stages[index], self.kernels[index]
            printer.lines.append("tl.debug_barrier()")
            for position, value in enumerate(stage.numbers, given):
                scalars[position] = printer.let(f"tl.load({self._pointer(value)} + one).to(tl.float64)")
            coefficients = printer.inline(kernel.prologue, [scalars[position] for position in kernel.scalars])
            if stage.domain is Extent.TENSOR:
                self._run_on_numbers(printer, index, coefficients)
            else:
                printer.lines += store_coefficients(kernel, coefficients, "(index + one)", "one == 0")
        if advance and advances:
            graph = build_scalar_graph(advance.formula, (torch.float64,) * given)
            new = printer.inline(graph, [scalars[position] for position in range(given)])
            printer.lines.append("tl.debug_barrier()")  # Every thread has read the cells that one writes.
            for (pointer, memory), count in zip(cells.values(), new, strict=True):
                printer.lines.append(f"tl.store({pointer}, {count}.to({memory}))")

    def _run_on_numbers(self, printer: Printer, index: int, coefficients: list[str]) -> None:
        """One thread reads and writes them."""
        stage, kernel, at = self._stages.stages[index], self.kernels[index], f"tl.arange(0, {THREADS})"
        printer.define_scalars(kernel, coefficients)
        places = [f"{self._pointer(stage.operands[k])} + {at}" for k in kernel.operands]
        printer.lines.append("tl.debug_barrier()")
        printer.update_lanes(kernel, places, at, f"{at} == 0", THREADS)
        for (_, value), node in zip(stage.results, kernel.result_nodes, strict=True):
            printer.lines.append(f"tl.store({self._pointer(value)} + {at}, {printer.names[node]}, {at} == 0)")

    def _body(self, index: int) -> list[str]:
        stage, printer = self._stages.stages[index], Printer()
        printer.lines += [
            "index = tl.load(row_of_program + first_program + tl.program_id(0))",
            *self._grid(index),
        ]
        printer.lines.append(f"program = tl.program_id(0) - {self._field('first', index)}")
        load_coefficients(printer, self.kernels[index])
        addresses = {value: printer.let(self._address(value)) for value in (*stage.operands, *stage.writes)}
        walked = [
            v
            for v in addresses
            if self._stages.values[v].extent is stage.domain and v not in self._key.blocked
        ]
        ored = " | ".join(map(addresses.__getitem__, walked)) or "program * 0"
        printer.lines.append(f"is_aligned = (({ored}) & 15) == 0")
        lines, body = printer.take(), _Body(self, index, printer, addresses, walked)
        if not is_tiled(self._stages, stage):
            return lines + body.flat()
        tiles = block("if is_aligned & (columns % 8 == 0)", body.tile(True)) + block("else", body.tile(False))
        if stage.key.blocked:
            return lines + tiles
        return lines + block(f"if height * columns <= {SMALL_MATRIX}", body.across()) + block("else", tiles)


class _Body:
    """Prints the ways in which a program can walk its elements. Each has a different suffix on its names."""

    def __init__(
        self, owner: StagePrinter, index: int, printer: Printer, addresses: dict[int, str], walked: list[int]
    ) -> None:
        self._owner, self._printer, self._addresses, self._walked = owner, printer, addresses, walked
        self._stage, self._kernel = owner._stages.stages[index], owner.kernels[index]
        self._reductions = owner._reductions(index)

    def _extent(self, result: Result) -> Extent:
        return self._owner._stages.values[result.value].extent

    def _place(self, value: int, suffix: str, is_aligned: bool = False) -> str:
        first = self._owner._pointer(value, self._addresses[value])
        if value in self._walked:
            return f"{f'tl.multiple_of({first}, 16)' if is_aligned else first} + at{suffix}"
        if value in self._owner._key.blocked:
            return f"{first} + at{suffix} // {whole_ops.BLOCK}"
        return f"{first} + {_INDEX[self._owner._stages.values[value].extent].format(suffix)}"

    def _elements(self, suffix: str, live: str | None, lanes: int, is_aligned: bool) -> dict[Result, str]:
        """Load, compute and store. Returns each reduction's terms, with its identity in spare lanes."""
        printer, terms = self._printer, {}
        places = [self._place(self._stage.operands[k], suffix, is_aligned) for k in self._kernel.operands]
        printer.update_lanes(self._kernel, places, f"at{suffix}.to(tl.int32)", live, lanes)
        for result, node in zip(self._stage.results, self._kernel.result_nodes, strict=True):
            value = printer.names[node]
            if result.op == "store":
                printer.lines.append(
                    f"tl.store({self._place(result.value, suffix, is_aligned)}, {value}, {live})"
                )
            else:
                terms[result] = (
                    printer.let(f"tl.where({live}, {value}, float('{result.identity}'))") if live else value
                )
        return terms

    def _identity(self, result: Result, lanes: int = THREADS) -> str:
        memory = TYPES[self._owner._stages.values[result.value].dtype].memory
        return f"tl.full([{lanes}], float('{result.identity}'), {memory})"

    def _leave(self, result: Result, value: str) -> str:
        """A program's one partial result."""
        program = "tl.program_id(0)" if self._owner._stages.is_joined else "program"
        return f"tl.store({self._owner._partials(result.value)} + {program}, {value})"

    def flat(self) -> list[str]:
        """A span of elements in a row, wherever the rows end: whole blocks, and then what is left."""
        printer, span = self._printer, span_of(self._owner._stages, self._stage)
        printer.lines += [
            f"start = program * {span}",
            f"left = tl.minimum(matrices * height * columns - start, {span}).to(tl.int32)",
            "done = left * 0",
        ]
        if (value := self._squared_in_fp64()) is not None:
            totals = {self._reductions[0]: self._sum_of_squares(value)}
        else:
            whole, part = (self._reduce(*walk) for walk in _WALKS)
            totals = {result: joined(result, whole[result], part[result]) for result in whole}
        return printer.take() + [self._leave(result, total) for result, total in totals.items()]

    def _walk(
        self, suffix: str, lanes: int, gather: Callable[[dict[Result, str], str | None], list[str]]
    ) -> None:
        """A loop from `done` on. `gather` gives its last lines, from the terms and the live lanes."""
        printer, is_whole = self._printer, lanes == BLOCK
        before = printer.take()
        printer.lines += _LOCATE.format(suffix, f"done * {THREADS} + tl.arange(0, {lanes})").splitlines()
        live = None if is_whole else printer.let(f"lane{suffix} < left")
        last = gather(self._elements(suffix, live, lanes, is_whole), live)
        goes_on = (
            f"is_aligned & (done * {THREADS} + {BLOCK} <= left)" if is_whole else f"done * {THREADS} < left"
        )
        loop = block(f"while {goes_on}", [*printer.take(), *last, f"done += {lanes // THREADS}"])
        printer.lines = before + loop

    def _reduce(self, suffix: str, lanes: int) -> dict[Result, str]:
        """One walk, and each reduction's result for it."""
        totals = {result: self._printer.let(self._identity(result, lanes)) for result in self._reductions}
        self._walk(
            suffix, lanes, lambda terms, _: [f"{totals[r]} = {joined(r, totals[r], terms[r])}" for r in terms]
        )
        return {result: self._printer.let(reduced(result, total, 0)) for result, total in totals.items()}

    def _squared_in_fp64(self) -> Node | None:
        """The `x` of a stage that does nothing but `x.double().square().sum()`, as the norm's does."""
        if len(self._stage.writes) != 1 or [result.op for result in self._reductions] != ["sum"]:
            return None
        square: Any = self._kernel.result_nodes[0]
        if op_name(square) != "mul" or (wide := square.args[0]) is not square.args[1]:
            return None
        if op_name(wide) != "_to_copy" or dtype_of(wide) != torch.float64:
            return None
        value = wide.args[0]
        # Any other narrow value has yet to be rounded.
        is_loaded = value.op == "placeholder" and dtype_of(value) in (torch.bfloat16, torch.float16)
        return value if is_loaded or dtype_of(value) == torch.float32 else None

    def _sum_of_squares(self, value: Node) -> str:
        """In pairs of fp32 values (squares.py). A span that is out of their range is walked again in fp64."""
        printer = self._printer
        (sums, peaks), (more_sums, more_peaks) = (self._sum_in_pairs(value, *walk) for walk in _WALKS)
        total = printer.let(f"tl.sum({sums} + {more_sums}, 0)")
        peak = printer.let(f"tl.max(tl.maximum({peaks}, {more_peaks}), 0)")
        before, printer.lines = printer.lines, ["done = left * 0"]
        (again,) = self._reduce("_again", THREADS).values()
        printer.lines = before + block(
            f"if is_out_of_range({total}, {peak})", [*printer.lines, f"{total} = {again}"]
        )
        return total

    def _sum_in_pairs(self, value: Node, suffix: str, lanes: int) -> tuple[str, str]:
        """One walk, and each thread's sum and largest magnitude. The unused fp64 terms are compiled away."""
        printer = self._printer
        total, error, peak = (printer.let(f"tl.full([{lanes}], 0, tl.float32)") for _ in range(3))

        def gather(_: object, live: str | None) -> list[str]:
            term = f"tl.where({live}, {printer.names[value]}, 0.0)" if live else printer.names[value]
            return [f"{total}, {error}, {peak} = add_square({total}, {error}, {peak}, {term})"]

        self._walk(suffix, lanes, gather)
        peaks = f"tl.max(tl.reshape({peak}, [{THREADS}, {lanes // THREADS}]), 1)"
        return f"sum_by_thread({total}, {error}, {THREADS})", peaks

    def tile(self, is_aligned: bool) -> list[str]:
        printer, suffix = self._printer, "_wide" if is_aligned else "_any"
        # Spelled so, the length of a row is known to be a multiple of 8, which allows 128-bit loads.
        length = "columns // 8 * 8" if is_aligned else "columns"
        printer.lines += _FIND_TILE.format(suffix, length=length, height=HEIGHT, width=WIDTH).splitlines()
        for result, terms in self._elements(suffix, f"live{suffix}", BLOCK, is_aligned).items():
            first, square = self._owner._partials(result.value), f"tl.reshape({terms}, [{HEIGHT}, {WIDTH}])"
            if self._extent(result) is Extent.ROW:
                row = printer.let(f"top{suffix} + tl.arange(0, {HEIGHT})")
                place = (
                    f"(strip{suffix} // row_tiles * height + {row}) * column_tiles + program % column_tiles"
                )
                printer.lines.append(
                    f"tl.store({first} + {place}, {reduced(result, square, 1)}, {row} < height)"
                )
            elif self._extent(result) is Extent.COLUMN:
                column = printer.let(f"left{suffix} + tl.arange(0, {WIDTH})")
                place = f"strip{suffix} * columns + {column}"
                printer.lines.append(
                    f"tl.store({first} + {place}, {reduced(result, square, 0)}, {column} < columns)"
                )
            else:
                printer.lines.append(self._leave(result, reduced(result, terms, 0)))
        return printer.take()

    def across(self) -> list[str]:
        """A lane for each small matrix, which finishes that matrix's reductions itself."""
        printer = self._printer
        printer.lines += [
            f"matrix = program * {THREADS} + tl.arange(0, {THREADS})",
            "live = matrix < matrices",
        ]
        totals = {
            r: printer.let(self._identity(r))
            for r in self._reductions
            if self._extent(r) is not Extent.COLUMN
        }
        lines, after_row, after_matrix = [*printer.take(), "down = height * 0"], [], []
        printer.lines.append("at = line * columns + column")
        for result, term in self._elements("", "live", THREADS, False).items():
            extent = self._extent(result)
            if extent is Extent.TENSOR:
                after_matrix.append(self._leave(result, reduced(result, totals[result], 0)))
            elif extent is Extent.COLUMN:
                place = printer.let(self._place(result.value, ""))
                before = f"tl.load({place}, live & (down > 0), float('{result.identity}'))"
                printer.lines.append(f"tl.store({place}, {joined(result, before, term)}, live)")
                continue
            else:
                store = f"tl.store({self._place(result.value, '')}, {totals[result]}, live)"
                after_row += [store, f"{totals[result]} = {self._identity(result)}"] * (extent is Extent.ROW)
                after_matrix += [store] * (extent is Extent.MATRIX)
            printer.lines.append(f"{totals[result]} = {joined(result, totals[result], term)}")
        row = ["line = matrix * height + down", "column = columns * 0"]
        row += block("while column < columns", [*printer.take(), "column += 1"])
        return lines + block("while down < height", [*row, *after_row, "down += 1"]) + after_matrix


# Only the program's start takes a 64-bit division. What is not read is compiled away.
_LOCATE = """\
lane{0} = {1}
at{0} = start + lane{0}
along{0} = (start % columns).to(tl.int32) + lane{0}
down{0} = along{0} // columns.to(tl.int32)
column{0} = along{0} - down{0} * columns.to(tl.int32)
line{0} = start // columns + down{0}
below{0} = (start // columns % height).to(tl.int32) + down{0}
matrix{0} = start // columns // height + below{0} // height.to(tl.int32)"""
_FIND_TILE = """\
length{0} = {length}
strip{0} = program // column_tiles
top{0}, left{0} = strip{0} % row_tiles * {height}, program % column_tiles * {width}
lane{0} = tl.arange(0, {height} * {width})
down{0}, column{0} = top{0} + lane{0} // {width}, left{0} + lane{0} % {width}
live{0} = (down{0} < height) & (column{0} < length{0})
matrix{0} = strip{0} // row_tiles + lane{0} * 0
line{0} = strip{0} // row_tiles * height + down{0}
at{0} = line{0} * length{0} + column{0}"""
