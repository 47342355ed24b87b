"""Split a prologue into the host's part, in fp64, and an fp32 part for the scalars that live on a device.

    k = 1 - beta; c = expm1(t * log(beta))    ->    host: k, l = log(beta);  device: c = expm1(t * l)

A2 and A3 run fp64 on their slow AI CPU. A prologue stays whole if fp32 would lose more than its last bits:
where rounded values may cancel, or are floored.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from compiled_optim.passes.analysis.nodes import op_name, value_of
from compiled_optim.passes.splice import extract


class NarrowPrologue(NamedTuple):
    """`device(*host(*host_scalars), *device_scalars)` gives the coefficients."""

    host: GraphModule
    device: GraphModule


@functools.cache
def narrow_prologue(prologue: GraphModule, on_device: tuple[bool, ...]) -> NarrowPrologue | None:
    """Split a prologue. `on_device` marks its inputs that are on the device. None if those need fp64."""
    graph = prologue.graph
    inputs = dict(zip(graph.find_nodes(op="placeholder"), on_device, strict=True))
    calls = [node for node in graph.nodes if node.op == "call_function"]
    late = {node for node in inputs if inputs[node]}
    for node in calls:
        late.update([] if late.isdisjoint(node.all_input_nodes) else [node])
    if not all(_suits_fp32(node, late) for node in calls if node in late):
        return None
    readers = [*(node for node in calls if node in late), graph.output_node()]
    uploaded = tuple(dict.fromkeys(a for node in readers for a in node.all_input_nodes if a not in late))
    host = extract([n for n in inputs if n not in late], [n for n in calls if n not in late], uploaded)
    device = extract([*uploaded, *(n for n in inputs if n in late)], readers[:-1], readers[-1].args[0])
    for node in device.graph.nodes:
        if node.kwargs.get("dtype") == torch.float64:
            node.update_kwarg("dtype", torch.float32)
    device.recompile()
    return NarrowPrologue(host, device)


def _suits_fp32(node: Node, late: set[Node]) -> bool:
    def is_exact(value: Any) -> bool:
        if op_name(value) == "scalar_tensor":
            return float(value.args[0]).is_integer()
        if op_name(value) in ("add", "sub"):
            return all(map(is_exact, value.args))
        return value.op == "placeholder" and value in late

    if op_name(node) not in ("add", "sub") or not value_of(node).is_floating_point():
        return op_name(node) != "floor"
    is_last = all(user.kwargs.get("dtype") == torch.float32 for user in node.users)
    return is_exact(node) or (is_last and any(map(is_exact, node.args)))
