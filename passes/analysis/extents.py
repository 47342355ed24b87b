"""Finds which nodes of an update a kernel can compute, and along which weight dimensions each varies.

    g: (0,) (1,)      g.sum(1): (0,)      .unsqueeze(1): (0,) ()      g @ g.T: left to torch

The weight is then seen as the stack of matrices on which most of them are rows, columns and so on.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from compiled_optim.ir.stages import REDUCED, Extent, Shape
from compiled_optim.ir.whole_ops import block_max, element_count, spread_blocks, sum_over_params
from compiled_optim.passes.analysis.nodes import is_pointwise, is_scalar, op_name, value_of

aten = torch.ops.aten
SUM, MAX = aten.sum.dim_IntList, aten.amax.default
_VIEWS = ("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "alias", "detach", "lift_fresh_copy")

# For each dimension of a value, the weight's dimensions that it is made of. Those of size 1 are left out.
Axes = tuple[tuple[int, ...], ...]
# The weight's dimensions that make up its matrices, its rows and its columns.
GridDims = tuple[range, ...]


def is_view(node: Node) -> bool:
    """Whether the node only reshapes its operand, keeping the elements in order."""
    return op_name(node) in _VIEWS and node.target is not aten.view.dtype


def reduced_dims(node: Any) -> set[int]:
    rank = value_of(node.args[0]).dim()
    return {dim % rank for dim in (node.args[1] if len(node.args) > 1 else ()) or range(rank) if rank}


def shape_of(extent: Extent, shape: Sequence[int], dims: GridDims) -> Shape:
    constant = {dim for axis in REDUCED[extent] for dim in dims[axis]}
    return tuple([1 if dim in constant else size for dim, size in enumerate(shape)])


class ExtentAnalysis:
    """Sorts an update's nodes into three kinds.

    `scalars` depend only on the update's scalars. `extent` maps those that stages can compute to their
    extents. All others are left to torch.
    """

    def __init__(
        self,
        calls: list[Node],
        shape: Shape,
        scalars: Iterable[Node],
        whole: Iterable[Node],
        blocked: Iterable[Node],
        small: Iterable[Node],
    ) -> None:
        self._calls, self._shape = calls, shape
        self._inputs = set(scalars), set(whole), set(blocked), list(small)
        self._all = self._aligned(shape) or ()
        self._follow(None)
        found = [_varying(axes) for axes in self.axes.values()]
        rank = len(shape)
        cuts = itertools.combinations_with_replacement(range(rank + 1), 2)
        grids = [(range(i), range(i, j), range(j, rank)) for i, j in cuts]
        # On a tie `max` takes the first grid, whose rows are longest.
        self.dims: GridDims = max(grids, key=lambda dims: sum(v in self._extents(dims) for v in found))
        self._known = self._extents(self.dims)
        self._follow(self._known)
        self.extent = {node: self._known[_varying(axes)] for node, axes in self.axes.items()}

    def extent_of_given(self, node: Node) -> Extent:
        """The smallest extent that can hold a result of torch's ops, for a kernel to read."""
        varying = _varying(self._aligned(value_of(node).shape) or ())
        return min(extent for dims, extent in self._known.items() if varying <= dims)

    def _extents(self, dims: GridDims) -> dict[frozenset[int], Extent]:
        """Maps each set of varying dimensions to its extent.

        If several extents match, the first in `order` wins.
        """
        order = Extent.ELEMENT, Extent.TENSOR, Extent.ROW, Extent.COLUMN, Extent.MATRIX
        shapes = {extent: shape_of(extent, self._shape, dims) for extent in reversed(order)}
        return {frozenset(d for d, size in enumerate(shape) if size > 1): e for e, shape in shapes.items()}

    def _follow(self, known: dict[frozenset[int], Extent] | None) -> None:
        scalars, whole, blocked, small = self._inputs
        self.scalars, self._per_block = set(scalars), set(blocked)
        self.axes: dict[Node, Axes] = dict.fromkeys(whole | blocked, self._all)
        for node in (*small, *self._calls):
            if node.target is element_count.op or (
                node.op != "placeholder"
                and self.scalars.issuperset(node.all_input_nodes)
                and _is_number(node)
            ):
                self.scalars.add(node)
                continue
            axes = self._aligned(value_of(node).shape) if node.op == "placeholder" else self._axes_of(node)
            # Small state is not sharded. If it has the weight's size, it cannot be walked beside a shard.
            is_misfit = (
                node.op == "placeholder" and axes is not None and _varying(axes) == _varying(self._all)
            )
            if axes is not None and not is_misfit and (known is None or _varying(axes) in known):
                self.axes[node] = axes

    def _axes_of(self, node: Any) -> Axes | None:
        value, inputs = value_of(node), [a for a in node.all_input_nodes if a not in self.scalars]
        if node.target is sum_over_params.op:
            return ()
        if not isinstance(value, Tensor) or value.is_complex() or not any(a in self.axes for a in inputs):
            return None
        if node.target is block_max.op or (
            node.target is not spread_blocks.op and inputs[0] in self._per_block
        ):
            self._per_block.add(node)
        if node in self._per_block or node.target is spread_blocks.op:
            return self._all
        if is_view(node):
            return self._regrouped(self.axes[inputs[0]], value.shape)
        if node.target in (SUM, MAX):
            dims, axes = reduced_dims(node), self.axes[inputs[0]]
            if value.dim() == len(axes):
                return tuple([() if dim in dims else axis for dim, axis in enumerate(axes)])
            return tuple([axis for dim, axis in enumerate(axes) if dim not in dims])
        if not is_pointwise(node.target) and node.target is not aten.copy.default:
            return None
        operands: list[Any] = [self.axes[a] for a in inputs if a in self.axes]
        given = [value_of(a) for a in inputs if a not in self.axes]
        if given and (self._all not in operands or any(tensor.is_complex() for tensor in given)):
            return None
        operands += [self._aligned(tensor.shape) for tensor in given]
        return None if None in operands else _broadcast(operands)

    def _aligned(self, shape: Sequence[int]) -> Axes | None:
        """The axes of a value that broadcasts to the weight."""
        sizes = list(enumerate(shape, len(self._shape) - len(shape)))
        if any(size != 1 and (dim < 0 or size != self._shape[dim]) for dim, size in sizes):
            return None
        return tuple([(dim,) if size > 1 else () for dim, size in sizes])

    def _regrouped(self, axes: Axes, shape: Sequence[int]) -> Axes | None:
        """The axes after a view to `shape`, or None if the view splits one of the weight's dimensions."""
        left, groups = [dim for axis in axes for dim in axis], []
        for size in shape:
            products = [math.prod(self._shape[dim] for dim in left[:count]) for count in range(len(left) + 1)]
            if size not in products:
                return None
            groups.append(tuple(left[: products.index(size)]))
            left = left[products.index(size) :]
        return tuple(groups)


def _is_number(node: Node) -> bool:
    """Whether a node can be a shared scalar. A total and its term cannot: they are per-tensor values."""
    is_for_total = any(other.target is sum_over_params.op for other in (node, *node.users))
    return is_scalar(node) and isinstance(value_of(node), Tensor) and not is_for_total


def _varying(axes: Axes) -> frozenset[int]:
    return frozenset(dim for axis in axes for dim in axis)


def _broadcast(operands: list[Axes]) -> Axes | None:
    """The axes of an element-wise result. None if it mixes or reorders the weight's dimensions."""
    merged: list[tuple[int, ...]] = []
    for meeting in itertools.zip_longest(*map(reversed, operands), fillvalue=()):
        if len(distinct := set(meeting) - {()}) > 1:
            return None
        merged.insert(0, next(iter(distinct), ()))
    dims = [dim for axis in merged for dim in axis]
    return tuple(merged) if dims == sorted(set(dims)) else None
