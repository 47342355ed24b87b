"""Round a constant to the 16-bit dtype of the tensor that it is compared with.

    eq(h, 0.2)    ->    eq(h, 0.2001953125)

Eager torch rounds it too. Older releases of Inductor do not, so that no bf16 value ever equals 0.2 there.
"""

import torch
from torch.fx import GraphModule

from compiled_optim._torch.tracing import isolated
from compiled_optim.ir.ops import COMPARISONS
from compiled_optim.passes.analysis.nodes import dtype_of, op_name


def round_compared_constants(gm: GraphModule) -> int:
    """Return the number of comparisons changed."""
    matches = 0
    for node in gm.graph.nodes:
        if (op_name(node) or "").strip("_") not in COMPARISONS or len(node.all_input_nodes) != 1:
            continue
        dtype = dtype_of(node.all_input_nodes[0])
        for index, value in enumerate(node.args if dtype in (torch.float16, torch.bfloat16) else ()):
            if isinstance(value, float):
                with isolated():
                    rounded = torch.tensor(value, dtype=dtype, device="cpu").item()
                node.update_arg(index, rounded)
                matches += rounded != value
    return matches
