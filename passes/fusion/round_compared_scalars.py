"""Round a scalar to the 16-bit dtype of the tensor that it is compared with.

    eq(h, 0.2)    ->    eq(h, 0.2001953125)

Eager torch rounds it too. Inductor in torch 2.10 does not, so that no bf16 value ever equals 0.2 there.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from compiled_optim._torch.tracing import isolated
from compiled_optim.ir.ops import COMPARISONS, FLOATS, keep_rounding
from compiled_optim.passes.analysis.nodes import dtype_of, is_scalar, op_name, value_of

_HALF = (torch.float16, torch.bfloat16)


def round_compared_scalars(gm: GraphModule) -> int:
    """Return the number of comparisons changed."""
    matches = 0
    for node in gm.graph.nodes:
        if (op_name(node) or "").strip("_") not in COMPARISONS or len(node.args) != 2:
            continue
        for index, (scalar, other) in enumerate((node.args, node.args[::-1])):
            if not isinstance(other, Node) or (dtype := dtype_of(other)) not in _HALF:
                continue
            if isinstance(scalar, float):
                with isolated():
                    node.update_arg(index, torch.tensor(scalar, dtype=dtype, device="cpu").item())
                matches += node.args[index] != scalar
            elif isinstance(scalar, Node) and _takes_dtype_of(scalar, other):
                with gm.graph.inserting_before(node):
                    node.update_arg(index, gm.graph.call_function(_rounded, (scalar, dtype)))
                matches += 1
    return matches


def _takes_dtype_of(scalar: Node, other: Node) -> bool:
    """Whether torch's type promotion rounds `scalar` to the dtype of `other`."""
    is_outranked = not is_scalar(other) or not isinstance(value_of(scalar), torch.Tensor)
    return is_scalar(scalar) and is_outranked and dtype_of(scalar) in set(FLOATS) - {dtype_of(other)}


def _rounded(scalar: Any, dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(scalar, torch.Tensor):
        scalar = torch.ones((), dtype=torch.float64, device="cpu") * scalar
    return keep_rounding(scalar.detach().to(dtype))
