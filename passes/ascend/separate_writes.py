"""Give each written input a separate value.

    copy_(a, x); copy_(b, x)    ->    copy_(a, x); copy_(b, copy_after(x, []))

torchair makes the input the memory of the value written to it. One value cannot live in two inputs,
so it silently drops one write; a value that is another input, or is also returned, needs a copy too.
"""

import torch
from torch.fx import GraphModule

from compiled_optim.ir.cann_ops import COPY_AFTER
from compiled_optim.passes.analysis.aliases import origin
from compiled_optim.passes.splice import call


def separate_writes(gm: GraphModule) -> int:
    """Return the number of copies added. The graph must be functionalised."""
    output = gm.graph.output_node()
    inputs = gm.graph.find_nodes(op="placeholder")
    taken = set(inputs)
    stored = set()
    copies = 0
    for write in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        if origin(write.args[1]) in taken:
            # As early as possible: once torchair has dropped a clone, an earlier write may hit the source.
            with gm.graph.inserting_after(max(write.args[1], inputs[-1])):
                write.update_arg(1, call(gm.graph, COPY_AFTER, write.args[1], []))
            copies += 1
        stored.add(origin(write.args[1]))
        taken |= stored
    for result in output.all_input_nodes:
        if origin(result) in stored:
            with gm.graph.inserting_before(output):
                output.replace_input_with(result, call(gm.graph, COPY_AFTER, result, []))
            copies += 1
    return copies
