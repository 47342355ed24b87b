"""Prints a kernel as two Triton functions, and the gradient norm as two more.

`prologue` has a lane per tensor and works in fp64. It leaves each tensor's coefficients in 8-byte slots of
`work`, and advances the scalar state. `body` has a program per `BLOCK` elements. Both find their tensors in
`table`, and their scalars in `scalars`, whose layouts are in tables.py.
"""

from typing import Any

import torch
from torch.fx import GraphModule

from compiled_optim.ir import whole_ops
from compiled_optim.ir.kernel import Advance, Kernel, KernelKey
from compiled_optim.ir.ops import FLOATS
from compiled_optim.passes.analysis.nodes import is_scalar, value_of
from compiled_optim.passes.build import build_kernel, build_scalar_graph
from compiled_optim.targets.triton.expressions import TYPES, Printer, Type, block, function, module, type_of
from compiled_optim.targets.triton.tables import ADDRESSES, FIRST_BLOCK, SIZE, TAG

# Eight elements a thread make 128-bit loads of 16-bit tensors.
BLOCK, THREADS = 2048, 256
# The prologue's threads. No thread of any kernel repeats another's lane, so what is written has one reader.
LANES = 64
NORM_BLOCK = 8 * BLOCK
# Which tensor a program has, and how much of it.
_FIND_BLOCK = """\
index = tl.load(row_of_block + tl.program_id(0))
row = table + index
start = (tl.program_id(0).to(tl.int64) - tl.load(row + {first} * rows)) * {size}
left = tl.minimum(tl.load(row + {length} * rows) - start, {size}).to(tl.int32)"""


def print_update(key: KernelKey, advance: Advance | None) -> str:
    """With scaled state, the module also has `measure_prologue` and `measure_body`, which run first."""
    kernel, functions = build_kernel(key), []
    if advance is not None and advance.measure is not None:
        functions += [
            print_prologue("measure_prologue", advance.measure, advance, key),
            _body("measure_body", build_kernel(advance.measure)),
        ]
    return module(*functions, print_prologue("prologue", key, advance, key), _body("body", kernel))


def print_prologue(name: str, key: KernelKey, advance: Advance | None, update: KernelKey) -> list[str]:
    kernel, printer = build_kernel(key), Printer(f"[{LANES}]")
    measured = advance.measured if advance else 0
    given = update.scalar_count - measured
    printer.lines += [
        f"index = tl.program_id(0) * {LANES} + tl.arange(0, {LANES})",
        "live = index < rows",
        f"own = scalars + tl.load(table + {TAG} * rows + index, live, 0) * {2 * given}",
    ]
    cells, values = {}, {}
    for column, (position, dtype) in enumerate(advance.cells if advance else (), len(key.dtypes)):
        address = f"tl.load(table + {ADDRESSES + column} * rows + index, live, 0)"
        cells[position] = printer.let(TYPES[dtype].pointer(address)), TYPES[dtype].memory
        values[position] = printer.let(f"tl.load({cells[position][0]}, live, 1.0).to(tl.float64)")
    advances = advance is not None and key is update
    for position in range(given) if advances else kernel.scalars:
        if position not in values:
            values[position] = printer.let(f"read_scalar(own + {position}, own + {given + position}, live)")

    stores = []
    if advance is not None and advances:
        found = [f"tl.load(amax + index * {measured} + {k}, live, 0)" for k in range(measured)]
        largest = [printer.let(f"{bits}.to(tl.float32, bitcast=True)") for bits in found]
        graph = build_scalar_graph(advance.formula, (torch.float64,) * given + (torch.float32,) * measured)
        new = printer.inline(graph, [*map(values.__getitem__, range(given)), *largest])
        values.update(enumerate(new[len(cells) :], given))
        for (pointer, memory), value in zip(cells.values(), new, strict=False):
            stores.append(f"tl.store({pointer}, {value}.to({memory}), live)")
    coefficients = printer.inline(kernel.prologue, [values[position] for position in kernel.scalars])
    stores += store_coefficients(kernel, coefficients, "index", "live")
    stores += [f"tl.store(amax + index * {key.amax} + {k}, 0, live)" for k in range(key.amax)]
    return function(name, ("table", "rows", "scalars", "work", "amax"), printer.lines + stores)


def _coefficient_type(node: Any) -> Type:
    dtype = value_of(node).dtype
    return TYPES[torch.float32] if dtype.is_floating_point and dtype.itemsize < 4 else type_of(node)


def _find_block(size: int) -> list[str]:
    return _FIND_BLOCK.format(first=FIRST_BLOCK, length=SIZE, size=size).splitlines()


def store_coefficients(kernel: Kernel, coefficients: list[str], index: str, live: str) -> list[str]:
    lines = []
    for slot, (node, value) in enumerate(zip(kernel.coefficient_nodes, coefficients, strict=True)):
        kept = _coefficient_type(node)
        pointer = kept.pointer(f"work + {index} * {len(coefficients)} + {slot}")
        lines.append(f"tl.store({pointer}, {kept.store.format(value)}, {live})")
    return lines


def load_coefficients(printer: Printer, kernel: Kernel) -> None:
    """Those of the tensor `index`, and all that is worked out from them alone."""
    for slot, node in enumerate(kernel.coefficient_nodes):
        kept = _coefficient_type(node)
        pointer = kept.pointer(f"work + index * {len(kernel.coefficient_nodes)} + {slot}")
        printer.define(node, kept.load.format(f"tl.load({pointer})"))
    for node in kernel.body.graph.nodes:
        if node.op == "call_function" and is_scalar(node):
            printer.define(node)


def _body(name: str, kernel: Kernel) -> list[str]:
    printer, addresses = Printer(), {}
    printer.lines += _find_block(BLOCK)
    load_coefficients(printer, kernel)
    for column, node in zip(kernel.operands, kernel.operand_nodes, strict=True):
        start = f"start // {whole_ops.BLOCK}" if column in kernel.blocked else "start"
        addresses[node] = printer.let(
            f"tl.load(row + {ADDRESSES + column} * rows) + {start} * {value_of(node).itemsize}"
        )
    lines = printer.take()
    whole = [f"lane = tl.arange(0, {BLOCK})", *_elements(printer, kernel, addresses, "lane", None)]
    # One element a thread, or this branch would set the register count of the whole kernel.
    part = [f"at = done + tl.arange(0, {THREADS})", "live = at < left"]
    part += [*_elements(printer, kernel, addresses, "at", "live"), f"done += {THREADS}"]
    aligned = " | ".join(address for node, address in addresses.items() if node not in kernel.blocked_nodes)
    lines += block(f"if (left == {BLOCK}) & ((({aligned}) & 15) == 0)", whole)
    lines += block("else", ["done = left * 0", *block("while done < left", part)])
    return function(name, ("table", "rows", "row_of_block", "work", "amax"), lines)


def _elements(
    printer: Printer, kernel: Kernel, addresses: dict[Any, str], at: str, live: str | None
) -> list[str]:
    """Load, compute and store the elements `at`. Without `live`, all exist and the addresses are aligned."""
    places = []
    for node, address in addresses.items():
        first = type_of(node).pointer(address)
        if node in kernel.blocked_nodes:
            places.append(f"{first} + {at} // {whole_ops.BLOCK}")
        else:
            places.append(f"{first if live else f'tl.multiple_of({first}, 16)'} + {at}")
    printer.update_lanes(kernel, places, f"start.to(tl.int32) + {at}", live, THREADS if live else BLOCK)
    for k, node in enumerate(kernel.result_nodes):
        # They are not negative, so their bits are ordered as they are.
        bits = f"{printer.names[node]}.to(tl.int32, bitcast=True)"
        largest = f"tl.max({f'tl.where({live}, {bits}, 0)' if live else bits})"
        place = f"amax + index * {len(kernel.result_nodes)} + {k}"
        printer.lines.append(f"tl.atomic_max({place}, {largest}, sem='relaxed')")
    return printer.take()


def print_norm(finish: GraphModule) -> str:
    """`squares` sums each block in fp64. `finish` adds the blocks up in a fixed order, and applies the graph.

    The graph takes the norm and then scalars. Its results are stored through the arguments after `scalars`.
    """
    lines = [*_find_block(NORM_BLOCK), f"kind = tl.load(row + {TAG} * rows)"]
    lines += [f"first = tl.load(row + {ADDRESSES} * rows)", f"lane = tl.arange(0, {BLOCK})"]
    lines += [f"sums = tl.full([{BLOCK}], 0, tl.float64)"]
    for code, dtype in enumerate(FLOATS):
        lines += block(f"if kind == {code}", _sum_squares(dtype, code))
    lines.append("tl.store(partial + tl.program_id(0), tl.sum(sums))")
    squares = function("squares", ("table", "rows", "row_of_block", "partial"), lines)

    printer = Printer("[1]")
    printer.lines += [f"sums = tl.full([{BLOCK}], 0, tl.float64)", "done = blocks * 0"]
    printer.lines += block(
        "while done < blocks",
        [f"at = done + tl.arange(0, {BLOCK})", "sums += tl.load(partial + at, at < blocks, 0.0)"],
    )
    printer.lines += [f"    done += {BLOCK}", "one = tl.arange(0, 1)"]
    given = len(finish.graph.find_nodes(op="placeholder")) - 1
    inputs = [printer.let("tl.sqrt(tl.sum(sums, 0, keep_dims=True))")]
    for k in range(given):
        inputs.append(printer.let(f"read_scalar(scalars + one + {k}, scalars + one + {given + k}, one == 0)"))
    outputs = {f"out{k}": value for k, value in enumerate(printer.inline(finish, inputs))}
    printer.lines += [
        f"tl.store({o} + one, {value}.to({o}.dtype.element_ty))" for o, value in outputs.items()
    ]
    return module(squares, function("finish", ("partial", "blocks", "scalars", *outputs), printer.lines))


def _sum_squares(dtype: torch.dtype, code: int) -> list[str]:
    own, address, done = TYPES[dtype], f"address{code}", f"done{code}"

    def adding(load: str, name: str) -> list[str]:
        value = f"{name}{code}"
        return [f"{value} = {own.load.format(load)}.to(tl.float64)", f"sums += {value} * {value}"]

    here = own.pointer(f"{address} + {done} * {dtype.itemsize}")
    whole = adding(f"tl.load(tl.multiple_of({here}, 16) + lane)", "whole")
    part = adding(f"tl.load({here} + lane, lane < left - {done}, 0)", "part")
    advance = f"{done} += {BLOCK}"
    return [
        f"{address} = first + start * {dtype.itemsize}",
        f"{done} = left * 0",
        *block(f"while ({done} + {BLOCK} <= left) & (({address} & 15) == 0)", [*whole, advance]),
        *block(f"while {done} < left", [*part, advance]),
    ]
