"""Prints a kernel as two Triton functions.

`prologue` has a lane per tensor and works in fp64. It leaves each tensor's coefficients in 8-byte slots of
`work`, and advances the scalar state. `body` has a program per `BLOCK` elements. Both find their tensors in
`table`, and their scalars in `scalars`, whose layouts are in tables.py.
"""

from typing import Any

import torch

from compiled_optim.ir import whole_ops
from compiled_optim.ir.kernel import Advance, Kernel, KernelKey
from compiled_optim.passes.analysis.nodes import value_of
from compiled_optim.passes.build import build_kernel, build_scalar_graph
from compiled_optim.targets.triton.expressions import (
    PER_THREAD,
    TYPES,
    Printer,
    Type,
    block,
    function,
    module,
    type_of,
)
from compiled_optim.targets.triton.tables import ADDRESSES, FIRST_BLOCK, SIZE, TAG

THREADS = 256
BLOCK = THREADS * PER_THREAD
# The prologue's threads. No thread of any kernel repeats another's lane, so what is written has one reader.
LANES = 64
# Which tensor a program has, and how much of it.
_FIND_BLOCK = f"""\
index = tl.load(row_of_block + tl.program_id(0))
row = table + index
start = (tl.program_id(0).to(tl.int64) - tl.load(row + {FIRST_BLOCK} * rows)) * {BLOCK}
left = tl.minimum(tl.load(row + {SIZE} * rows) - start, {BLOCK}).to(tl.int32)"""


def print_update(key: KernelKey, advance: Advance | None) -> str:
    kernel = build_kernel(key)
    return module(_prologue(key, kernel, advance), _body(kernel))


def _prologue(key: KernelKey, kernel: Kernel, advance: Advance | None) -> list[str]:
    printer, given = Printer(f"[{LANES}]"), key.scalar_count
    printer.lines += [
        f"index = tl.program_id(0) * {LANES} + tl.arange(0, {LANES})",
        "live = index < rows",
        f"inputs = scalars + tl.load(table + {TAG} * rows + index, live, 0) * {2 * given}",
    ]
    cells, values = {}, {}
    for column, (position, dtype) in enumerate(advance.cells if advance else (), len(key.dtypes)):
        address = f"tl.load(table + {ADDRESSES + column} * rows + index, live, 0)"
        cells[position] = printer.let(TYPES[dtype].pointer(address)), TYPES[dtype].memory
        values[position] = printer.let(f"tl.load({cells[position][0]}, live, 1.0).to(tl.float64)")
    for position in range(given) if advance else kernel.scalars:
        if position not in values:
            values[position] = printer.let(
                f"read_scalar(inputs + {position}, inputs + {given + position}, live)"
            )

    stores = []
    if advance is not None:
        graph = build_scalar_graph(advance.formula, (torch.float64,) * given)
        new = printer.inline(graph, [values[position] for position in range(given)])
        for (pointer, memory), value in zip(cells.values(), new, strict=True):
            stores.append(f"tl.store({pointer}, {value}.to({memory}), live)")
    coefficients = printer.inline(kernel.prologue, [values[position] for position in kernel.scalars])
    stores += store_coefficients(kernel, coefficients, "index", "live")
    return function("prologue", ("table", "rows", "scalars", "work"), printer.lines + stores)


def _coefficient_type(node: Any) -> Type:
    dtype = value_of(node).dtype
    return TYPES[torch.float32] if dtype.is_floating_point and dtype.itemsize < 4 else type_of(node)


def store_coefficients(kernel: Kernel, coefficients: list[str], index: str, live: str) -> list[str]:
    lines = []
    for slot, (node, value) in enumerate(zip(kernel.coefficient_nodes, coefficients, strict=True)):
        kind = _coefficient_type(node)
        pointer = kind.pointer(f"work + {index} * {len(coefficients)} + {slot}")
        lines.append(f"tl.store({pointer}, {kind.store.format(value)}, {live})")
    return lines


def load_coefficients(printer: Printer, kernel: Kernel) -> None:
    """Print the loads of the coefficients of tensor `index`."""
    kinds = list(map(_coefficient_type, kernel.coefficient_nodes))
    pointers = [kind.pointer(f"work + index * {len(kinds)} + {slot}") for slot, kind in enumerate(kinds)]
    sources: Any = kernel.prologue.graph.output_node().args[0]
    printer.define_scalars(
        kernel,
        [
            printer.constant(source) or kind.load.format(f"tl.load({pointer})")
            for source, kind, pointer in zip(sources, kinds, pointers, strict=True)
        ],
    )


def threads_for(kernel: Kernel) -> int:
    """Arithmetic bounds a kernel with int8 state, so its threads take more elements for the same setup."""
    return THREADS // 4 if kernel.blocked else THREADS


def _body(kernel: Kernel) -> list[str]:
    printer, addresses, threads = Printer(), {}, threads_for(kernel)
    printer.lines += _FIND_BLOCK.splitlines()
    load_coefficients(printer, kernel)
    for column, node in zip(kernel.operands, kernel.operand_nodes, strict=True):
        start = f"start // {whole_ops.BLOCK}" if column in kernel.blocked else "start"
        addresses[node] = printer.let(
            f"tl.load(row + {ADDRESSES + column} * rows) + {start} * {value_of(node).itemsize}"
        )
    lines = printer.take()
    width = threads * PER_THREAD
    whole = [f"lane = begin + tl.arange(0, {width})", *_elements(printer, kernel, addresses, "lane", None)]
    whole = block(f"for begin in range(0, {BLOCK}, {width})", whole)
    # One element a thread, or this branch would set the register count of the whole kernel.
    part = [f"at = done + tl.arange(0, {threads})", "live = at < left"]
    part += [*_elements(printer, kernel, addresses, "at", "live"), f"done += {threads}"]
    aligned = " | ".join(address for node, address in addresses.items() if node not in kernel.blocked_nodes)
    lines += block(f"if (left == {BLOCK}) & ((({aligned}) & 15) == 0)", whole)
    lines += block("else", ["done = left * 0", *block("while done < left", part)])
    return function("body", ("table", "rows", "row_of_block", "work"), lines)


def _elements(
    printer: Printer, kernel: Kernel, addresses: dict[Any, str], at: str, live: str | None
) -> list[str]:
    """Load, compute and store the elements `at`. Without `live`, all exist and the addresses are aligned."""
    places, loads, lanes = [], {}, threads_for(kernel) * (1 if live else PER_THREAD)
    for node, address in addresses.items():
        first = type_of(node).pointer(address)
        if node in kernel.blocked_nodes:
            places.append(f"{first} + {at} // {whole_ops.BLOCK}")
            continue
        places.append(f"{first if live else f'tl.multiple_of({first}, 16)'} + {at}")
        if kernel.blocked and not live and value_of(node).itemsize < 4:
            loads[node] = f"load_in_words({first} + begin, {lanes})"
    printer.update_lanes(kernel, places, f"start.to(tl.int32) + {at}", live, lanes, loads)
    return printer.take()
