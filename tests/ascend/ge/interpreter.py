"""Execute a GE graph with torch.

This checks wiring, operand order, dtypes and write-back. It says nothing about CANN's compiler, its
kernels' rounding or its schedule: nodes run in torchair's order, so right numbers do not show that a
graph is free of races. hazards.py checks that.
"""

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.ascend.ge.graph import NON_COMPUTE_TYPES, GraphError, Value
from tests.ascend.ge.ops import OPS
from tests.ascend.ge.prototypes import find_prototype

ANY_SIZE, ANY_RANK = -1, -2


def check_graph(graph):
    for node in graph.live_nodes:
        if node.type in NON_COMPUTE_TYPES:
            continue
        if node.type not in OPS:
            raise GraphError(f"the GE interpreter has no op {node.type}; add it under tests/ascend/ge/ops")
        if prototype := find_prototype(node.type):
            check_port_names(node, "inputs", node.input_names, prototype.inputs)
            check_port_names(node, "outputs", node.output_names, prototype.outputs)


def check_port_names(node, role, names, ports):
    """Kernels take operands by position while in-place writes go by name, so both must be right."""
    if any(kind == "dynamic" for _, kind in ports):
        return
    declared = [name for name, _ in ports]
    if names != declared[: len(names)] or any(kind == "required" for _, kind in ports[len(names) :]):
        raise GraphError(f"{node} has {role} {names}, but its prototype has {declared}")


def run_graph(graph, inputs, assigned_outputs):
    """With meta inputs, shapes and dtypes are still checked and inferred, but no data is computed."""
    # The engine works on raw memory, unseen by dispatch modes, autograd and version counters.
    with _disable_current_modes(), torch.no_grad():
        values = {}
        for node, placement, tensor in zip(graph.inputs, graph.input_placements, inputs, strict=True):
            check_input(node, placement, tensor)
            values[Value(node)] = tensor.data
        for node in graph.live_nodes:
            if node.type == "Const":
                values[Value(node)] = node.attrs["value"].clone()
            elif node.type not in NON_COMPUTE_TYPES:
                results = run_node(node, [values[value] if value else None for value in node.inputs])
                values.update((Value(node, port), result) for port, result in enumerate(results))
        device = "meta" if any(tensor.is_meta for tensor in inputs) else "cpu"
        # Every output is copied before any is stored, since one may be the old value of another's buffer.
        outputs = [values[value].to(device, copy=True) for value in graph.net_output.inputs]
        return store_outputs(graph, outputs, assigned_outputs or [None] * len(outputs))


def check_input(node, placement, tensor):
    dtype, shape = node.attrs["dtype"], node.attrs["shape"]
    shape_fits = shape == [ANY_RANK] or (
        len(shape) == tensor.ndim
        and all(declared in (ANY_SIZE, size) for declared, size in zip(shape, tensor.shape, strict=True))
    )
    if tensor.dtype != dtype or not shape_fits:
        raise GraphError(f"{node} is {dtype} {shape}, but was fed {describe(tensor)}")
    if not tensor.is_contiguous():
        raise GraphError(f"{node} is read as dense memory, but was fed strides {tensor.stride()}")
    if tensor.is_cpu != (placement == "host"):
        raise GraphError(f"{node} is a {placement} input, but was fed a tensor on {tensor.device}")


def run_node(node, operands):
    op = OPS[node.type]
    on_meta = any(tensor is not None and tensor.is_meta for tensor in operands)
    index_positions = {position % len(operands) for position in op.index_operands}
    try:
        arguments = []
        for position, tensor in enumerate(operands):
            if tensor is None:
                arguments.append(None)
            elif position in index_positions:
                arguments.append(tensor.reshape(-1).tolist())
            else:
                arguments.append(tensor.to("meta") if on_meta else tensor)
        results = op.compute(*arguments, **node.attrs)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise GraphError(f"{node} on ({', '.join(map(describe, operands))}): {error}") from error
    results = [results] if isinstance(results, torch.Tensor) else results
    if op.aliases or node.overwritten:
        return results
    # torch returns views where GE fills new memory, which a later in-place op would tell apart.
    return [result.clone(memory_format=torch.contiguous_format) for result in results]


def store_outputs(graph, outputs, buffers):
    stored = []
    for index, (output, dtype, buffer) in enumerate(zip(outputs, graph.output_dtypes, buffers, strict=True)):
        if output.dtype != dtype:
            raise GraphError(f"output {index} is declared {dtype}, but is {describe(output)}")
        if buffer is not None:
            if (buffer.dtype, buffer.shape) != (output.dtype, output.shape):
                raise GraphError(f"output {index} is {describe(output)}, its buffer {describe(buffer)}")
            if not output.is_meta:
                buffer.data.copy_(output)
        stored.append(output if buffer is None else buffer)
    return stored


def describe(tensor):
    return "nothing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
