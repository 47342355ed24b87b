"""Move arithmetic on scalars into a `prologue` submodule, so that it is not repeated per element.

    q = mul(p, sub(1, mul(lr, decay)))    ->    k = prologue(lr, decay)[0]; q = mul(p, k)

A scalar computed from a tensor, or from an input that the graph overwrites, stays.
"""

from torch.fx import GraphModule, Node

from compiled_optim.passes.analysis.chains import ChainFinder
from compiled_optim.passes.analysis.nodes import is_scalar
from compiled_optim.passes.splice import depth_first, extract, replace_with_call


def hoist_scalars(gm: GraphModule) -> int:
    """Return the number of ops moved."""
    finder = ChainFinder(gm.graph)
    known: dict[Node, None] = {}
    for node in gm.graph.nodes:
        computable = node in finder.ops and all(argument in known for argument in node.all_input_nodes)
        constant = is_scalar(node) and not finder.written_by_any.touches(node, -1)
        if constant and (node.op == "placeholder" or computable):
            known[node] = None
    work = [node for node in known if node.op != "placeholder"]
    if not work or hasattr(gm, "prologue"):
        return 0

    rest = [node for node in gm.graph.nodes if node not in known]
    results = list(dict.fromkeys(a for node in rest for a in node.all_input_nodes if a in known))
    ordered = depth_first(results, set(work))
    read = [*(argument for node in ordered for argument in node.all_input_nodes), *results]
    inputs = list(dict.fromkeys(node for node in read if node.op == "placeholder"))
    gm.add_submodule("prologue", extract(inputs, ordered, tuple(results)))
    first = next(node for node in gm.graph.nodes if node.op != "placeholder")
    replace_with_call("prologue", inputs, results, work, before=first)
    return len(work)
