"""Canonical nodes as sympy expressions and back, so that chains are matched by their math."""

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from compiled_optim.passes.analysis.nodes import dtype_of, is_scalar, op_name
from compiled_optim.passes.splice import call

aten = torch.ops.aten
_WIDE = (torch.float32, torch.float64)
_RATIONAL: dict[Any, Callable[..., Any]] = {
    aten.add.Tensor: operator.add,
    aten.sub.Tensor: operator.sub,
    aten.mul.Tensor: operator.mul,
    aten.div.Tensor: operator.truediv,
    aten.neg.default: operator.neg,
    aten.reciprocal.default: lambda x: 1 / x,
    aten.clone.default: lambda x: x,
    aten.copy.default: lambda _, x: x,
}


class Algebra:
    """Builds expressions from a graph. Rational arithmetic is expanded, and any other node is a symbol."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._symbols: dict[Node, Any] = {}
        self._conditions: set[Any] = set()
        self.node_of: dict[Any, Node] = {}

    def symbol(self, node: Node) -> Any:
        """The symbol for a node. For an rsqrt node it stands for the square root, not its reciprocal."""
        if node not in self._symbols:
            self._symbols[node] = sympy.Symbol(node.name)
            self.node_of[self._symbols[node]] = node
        return self._symbols[node]

    def expression(self, root: Node, cuts: Collection[Node] = ()) -> Any:
        @functools.cache
        def of(node: Any) -> Any:
            if node in cuts or not all(isinstance(argument, Node) for argument in node.args):
                # Zero stays a symbol, so that a step size of 0 can still cancel out of a denominator.
                is_number = node.target is aten.scalar_tensor.default and 0 < abs(node.args[0]) < float("inf")
                return sympy.Rational(node.args[0]) if is_number else self.symbol(node)
            if node.target in _RATIONAL and not node.kwargs:
                return _RATIONAL[node.target](*map(of, node.args))
            if node.target is aten.where.self and is_scalar(node.args[0]):
                chosen = self.symbol(node.args[0])
                self._conditions.add(chosen)
                return chosen * of(node.args[1]) + (1 - chosen) * of(node.args[2])
            if op_name(node) == "_to_copy" and is_scalar(node) and dtype_of(node) in _WIDE:
                return of(node.args[0])
            return (
                1 / self.symbol(node)
                if op_name(node) == "rsqrt" and not is_scalar(node)
                else self.symbol(node)
            )

        return of(root)

    def tensors_in(self, expression: Any) -> list[Node]:
        return [node for symbol in expression.free_symbols if not is_scalar(node := self.node_of[symbol])]

    def coefficients(self, expression: Any, *terms: Any) -> list[Any] | None:
        """The scalars `c` for which `expression == sum(c * term)`, if there are any."""
        tensors = sorted({self.symbol(n) for e in (expression, *terms) for n in self.tensors_in(e)}, key=str)
        numerator, denominator = sympy.fraction(sympy.cancel(expression))
        if not tensors or self.tensors_in(denominator) or expression.has(sympy.zoo, sympy.nan):
            return None
        found = sympy.Poly(numerator, *tensors).as_dict()
        wanted = [found.pop(sympy.Poly(term, *tensors).monoms()[0], sympy.S.Zero) for term in terms]
        results = [sympy.cancel(coefficient / denominator) for coefficient in wanted]
        # As arithmetic, a selection would let a NaN through from the side that was not chosen.
        selects = any(result.free_symbols & self._conditions for result in results)
        return None if found or selects else results

    def emit(self, expression: Any) -> Node:
        """fp64 scalar nodes that compute `expression`, at the graph's insertion point."""
        if expression.is_number:
            return self.constant(float(expression))
        if expression.is_Symbol:
            node = self.node_of[expression]
            return node if dtype_of(node) == torch.float64 else self.cast(node, torch.float64)
        if expression.is_Pow:
            return call(self._graph, aten.pow.Tensor_Tensor, *map(self.emit, expression.args))
        op = aten.add.Tensor if expression.is_Add else aten.mul.Tensor
        return functools.reduce(lambda a, b: call(self._graph, op, a, b), map(self.emit, expression.args))

    def constant(self, value: float) -> Node:
        return call(
            self._graph, aten.scalar_tensor.default, value, dtype=torch.float64, device=torch.device("cpu")
        )

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return call(self._graph, aten._to_copy.default, node, dtype=dtype)


def is_one(expression: Any) -> bool:
    """Whether an expression is 1, allowing for a `1 - beta` that was rounded before it reached the graph."""
    excess = sympy.cancel(expression - 1)
    return bool(excess.is_number and abs(excess) < 1e-12)
