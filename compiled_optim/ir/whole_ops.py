"""Functions of several torch ops that our traces keep as one node. Other tracers see the separate ops."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

# Block-wise state has one more number for this many elements, in row-major order.
BLOCK = 32
_EXPONENT_BITS = 0x7F800000

_functions: dict[Any, Callable[..., Tensor]] = {}
# Other threads may see it set. That is harmless, since an op runs its function.
_keeping: list[None] = []


@contextlib.contextmanager
def kept_whole() -> Iterator[None]:
    """A context in which each of these functions calls its custom op, and so is traced as one node."""
    _keeping.append(None)
    try:
        yield
    finally:
        _keeping.pop()


def whole_op(fake: Callable[..., Tensor]) -> Callable[[Callable[..., Tensor]], Any]:
    """Decorate a function to be such an op.

    The result has the attributes `op`, `definition` and `function`.
    """

    def define(function: Callable[..., Tensor]) -> Any:
        name = function.__name__
        definition = torch.library.custom_op(f"compiled_optim::{name}", function, mutates_args=())
        definition.register_fake(fake)
        op = getattr(torch.ops.compiled_optim, name).default
        _functions[op] = function

        def call(*args: Any) -> Tensor:
            return function(*args) if torch.compiler.is_dynamo_compiling() or not _keeping else op(*args)

        vars(call).update(op=op, definition=definition, function=function)
        call.__doc__ = function.__doc__
        return call

    return define


@functools.cache
def spelled_out(gm: GraphModule) -> GraphModule:
    """A copy of the module in which each of these ops is replaced by its Python function."""
    if not any(node.target in _functions for node in gm.graph.nodes):
        return gm
    graph = copy.deepcopy(gm.graph)
    for node in graph.nodes:
        node.target = _functions.get(node.target, node.target)
    return GraphModule(gm, graph)


def block_count(elements: int) -> int:
    return (elements + BLOCK - 1) // BLOCK


@whole_op(lambda values: values.new_empty(block_count(values.numel())))
def block_max(values: Tensor) -> Tensor:
    """The largest value of each block. None may be negative or NaN."""
    flat = values.reshape(-1)
    if spare := -flat.numel() % BLOCK:
        flat = torch.cat([flat, torch.zeros(spare, dtype=flat.dtype, device=flat.device)])
    return flat.view(flat.numel() // BLOCK, BLOCK).max(1).values


@whole_op(lambda per_block, like: per_block.new_empty(like.shape))
def spread_blocks(per_block: Tensor, like: Tensor) -> Tensor:
    """Each block's value, for each element of `like`."""
    # Not one expansion and a slice: Inductor would split that loop by `BLOCK` on a CPU, and drop the rest.
    whole, left = like.numel() // BLOCK, like.numel() % BLOCK
    parts = [per_block[:whole].unsqueeze(1).expand(whole, BLOCK).reshape(-1)] if whole or not left else []
    return torch.cat(parts + ([per_block[whole:].expand(left)] if left else [])).view(like.shape)


@whole_op(lambda values, dims: values.new_empty((), dtype=torch.float64))
def element_count(values: Tensor, dims: list[int]) -> Tensor:
    """The number of elements reduced over `dims`. Stages take it as a scalar, so they serve any shape."""
    count = math.prod(values.shape[dim] for dim in dims if values.dim())
    return torch.full((), count, dtype=torch.float64, device=values.device)


@whole_op(lambda term: torch.empty_like(term))
def sum_over_params(term: Tensor) -> Tensor:
    """The sum of a 0-d term over all parameters of a step. Only stages can compute it."""
    raise RuntimeError("Rule.total needs all parameters at once, and here they are updated one by one")


@whole_op(lambda master, weight: torch.empty_like(master))
def reconciled(master: Tensor, weight: Tensor) -> Tensor:
    """The fp32 master where it rounds to the weight, and the weight elsewhere."""
    info, wide = torch.finfo(weight.dtype), weight.float()
    # Not written as a cast, because Inductor drops a round trip through 16 bits.
    power_below = (master.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    half_spacing = power_below.clamp(min=info.tiny) * (info.eps / 2)
    return torch.where((master - wide).abs() <= half_spacing, master, wide)
