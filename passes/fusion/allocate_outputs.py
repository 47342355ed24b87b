"""Turn new state that a graph returns into a write, so that it can be part of a chain.

    b = g.clone(); p.sub_(b); return b    ->    ...; out = empty(); out.copy_(b); return out

This is SGD's first step, and every step of an optimizer that rebinds its state. A result that feeds no
write to an input, that any other kind of op reads, or that ends up in no chain, is left alone.
"""

import torch
from torch.fx import GraphModule, Node

from compiled_optim.ir.ops import FLOATS
from compiled_optim.passes.analysis.chains import ChainFinder
from compiled_optim.passes.analysis.nodes import is_input, is_scalar, value_of
from compiled_optim.passes.splice import ancestors, call, substitute


def allocate_outputs(gm: GraphModule) -> int:
    """Return the number of results given a buffer."""
    finder, output = ChainFinder(gm.graph), gm.graph.output_node()
    updates = [
        n for n, op in finder.ops.items() if op.written and is_input(finder.tensor[n]) and not is_scalar(n)
    ]
    feeds_an_update = {finder.tensor[node] for node in ancestors(updates)}
    opaque = {finder.tensor[a] for n in finder.nodes[:-1] if n not in finder.ops for a in n.all_input_nodes}
    buffers: dict[Node, Node] = {}
    new: dict[Node, Node] = {}
    for result in output.all_input_nodes:
        tensor, value = finder.tensor[result], value_of(result)
        if tensor not in finder.ops or tensor not in feeds_an_update or tensor in opaque or is_scalar(tensor):
            continue
        if (
            value.requires_grad
            or value.dtype not in FLOATS
            or not all(isinstance(n, int) for n in value.shape)
        ):
            continue
        if tensor not in buffers:
            with gm.graph.inserting_before(output):
                layout = {"dtype": value.dtype, "device": value.device}
                buffers[tensor] = call(
                    gm.graph, torch.empty_strided, tuple(value.shape), value.stride(), **layout
                )
                gm.graph.call_method("copy_", (buffers[tensor], result)).meta["val"] = value_of(
                    buffers[tensor]
                )
        new[result] = buffers[tensor]
    substitute(new, [output])
    chains = ChainFinder(gm.graph).find() if buffers else []
    chained = {node for chain in chains if any(map(is_input, chain.written)) for node in chain.written}
    unchained = set(buffers.values()) - chained
    substitute({buffer: buffer.next.all_input_nodes[1] for buffer in unchained}, [output])
    for buffer in unchained:
        gm.graph.erase_node(buffer.next)
        gm.graph.erase_node(buffer)
    return len(chained & set(buffers.values()))
