"""Replace each op that torchair refuses by torch's decomposition of it, recursively.

    silu_backward(g, x)    ->    s = sigmoid(x); g * s * (1 + x * (1 - s))

Many of torchair's converters only raise, and others raise for some arguments. So no list is kept: each
distinct call is tried on torchair alone. An op without a usable decomposition stays, and torchair reports it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from compiled_optim._torch.tracing import OpOverload, decomposition_of, is_mutating
from compiled_optim.passes.analysis.nodes import call_signature, dtype_of, op_name
from compiled_optim.passes.ascend.decompose_for_torchair import decompose_for_torchair
from compiled_optim.passes.splice import inline, replace_results, trace_call

aten, prims = torch.ops.aten, torch.ops.prims
# A decomposition may lead back to the same op, by way of others.
_DEEPEST = 6


def _broadcast_in_dim(x: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
    sizes = dict(zip(dims, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]).expand(shape)


def _variance(x: Tensor, dims: Sequence[int], correction: float = 1) -> Tensor:
    deviation, count = x - x.mean(list(dims), keepdim=True), math.prod(x.shape[axis] for axis in dims)
    return (deviation * deviation).sum(list(dims)) / max(count - correction, 0)


def _padded(x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    for axis, before, after in zip(reversed(range(x.dim())), pad[::2], pad[1::2], strict=False):
        x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        ends = [
            x.new_full((*x.shape[:axis], max(n, 0), *x.shape[axis + 1 :]), value) for n in (before, after)
        ]
        x = torch.cat([part for part in (ends[0], x, ends[1]) if part.shape[axis]] or [x], axis)
    return x


def _rolled(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _rolled(x.reshape(-1), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        if moved := shift % max(x.shape[dim], 1):
            x = torch.cat(
                [x.narrow(dim, x.shape[dim] - moved, moved), x.narrow(dim, 0, x.shape[dim] - moved)], dim
            )
    return x.clone()


def _put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    """`index_put` as a scatter. It raises for a boolean mask, whose result has no static shape."""
    places = aten.index(torch.arange(x.numel(), device=x.device).view(x.shape), indices)
    scatter = torch.scatter_add if accumulate else torch.scatter
    return scatter(x.reshape(-1), 0, places.reshape(-1), values.expand(places.shape).reshape(-1)).view(
        x.shape
    )


# Our decompositions, for ops whose torch decomposition needs a primitive that torchair lacks, or writes into
# slices.
_OVERRIDES: dict[Any, Callable[..., Tensor]] = {
    prims.broadcast_in_dim.default: _broadcast_in_dim,
    prims.squeeze.default: lambda x, dims: x.reshape(
        [n for axis, n in enumerate(x.shape) if axis not in dims]
    ),
    prims.var.default: _variance,
    prims.sum.default: torch.sum,
    prims.div.default: torch.div,
    aten.constant_pad_nd.default: _padded,
    aten.roll.default: _rolled,
    aten.index_put.default: _put,
}


def decompose_unconverted(gm: GraphModule, converts: Callable[[Node], bool]) -> int:
    """Return the number of ops replaced. `converts` says whether torchair takes a call."""
    # The layers of a model repeat the same calls.
    known: dict[str, GraphModule | bool] = {}

    def mended(node: Node, depth: int) -> GraphModule | bool:
        """Returns True if the call converts, else an equivalent module that converts, else False."""
        if not isinstance(node.target, OpOverload) or not _is_pure(node):
            return True
        if (signature := call_signature(node)) not in known:
            is_fine = not _is_mistranslated(node) and converts(node)
            known[signature] = is_fine or (depth < _DEEPEST and decomposed(node, depth))
        return known[signature]

    def decomposed(node: Any, depth: int) -> GraphModule | bool:
        if (function := _OVERRIDES.get(node.target) or decomposition_of(node.target)) is None:
            return False
        try:
            module = trace_call(node, function, functionalise=False)  # That refuses torch's primitive views.
            if not all(map(_is_pure, module.graph.nodes)):
                module = trace_call(node, function)
        except (NotImplementedError, RuntimeError):  # It does not cover these arguments.
            return False
        module.graph.eliminate_dead_code()
        if module.graph.find_nodes(op="get_attr"):
            return False
        decompose_for_torchair(module)
        return module if all(mend_all(module, depth + 1)) else False

    def mend_all(module: GraphModule, depth: int) -> list[GraphModule | bool]:
        outcomes = {node: mended(node, depth) for node in module.graph.nodes}
        for node, outcome in outcomes.items():
            if isinstance(outcome, GraphModule):
                with module.graph.inserting_before(node):
                    replace_results(node, inline(module.graph, outcome, node.all_input_nodes))
        return list(outcomes.values())

    return sum(isinstance(outcome, GraphModule) for outcome in mend_all(gm, 0))


def _is_pure(node: Node) -> bool:
    return not (isinstance(node.target, OpOverload) and is_mutating(node.target))


def _is_mistranslated(node: Node) -> bool:
    """Whether torchair converts the call to something that computes other values."""
    if node.target in (aten.gelu.default, aten.gelu_backward.default):
        return node.kwargs.get("approximate", "none") == "none"  # It always becomes the tanh form.
    if node.target is aten.constant_pad_nd.default:
        return dtype_of(node) != torch.float32  # The value to pad with is always given as fp32.
    if node.target is aten.select_backward.default:
        return True  # What was not selected is left uninitialised, where it must be zero.
    # Training returns its statistics in another order than torch's. A2 and A3 also save the variance where
    # torch saves the reciprocal root, so backward has to go with it.
    name = op_name(node) or ""
    return "native_batch_norm" in name and not name.endswith("no_training")
