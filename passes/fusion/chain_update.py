"""Makes the `KernelKey` of a multi-tensor node, so that our targets can run a chain found in a graph."""

import copy
from dataclasses import dataclass, field

import torch
from torch.fx import GraphModule

from compiled_optim.ir.fused import MultiTensorUpdate
from compiled_optim.ir.kernel import KernelKey
from compiled_optim.ir.stages import any_vector
from compiled_optim.passes.analysis.nodes import is_scalar, value_of
from compiled_optim.passes.explicit import ExplicitArithmetic


@dataclass(frozen=True)
class ChainFormula:
    signature: str
    arithmetic: ExplicitArithmetic = field(compare=False)

    def __call__(self, *inputs: torch.Tensor) -> None:
        copy.copy(self.arithmetic).run(*inputs)  # An interpreter keeps the state of its run.

    def __str__(self) -> str:
        return f"chain of {len(self.arithmetic.ops)} ops"


def update_of(fused: MultiTensorUpdate) -> KernelKey:
    inputs = fused.chain.graph.find_nodes(op="placeholder")
    dtypes = tuple(value_of(node).dtype for node in inputs if not is_scalar(node))
    formula = ChainFormula(fused.signature, ExplicitArithmetic(fused.chain, exact_scalars=True))
    stand_in = any_vector if fused.reduces else None
    return KernelKey(formula, len(inputs) - len(dtypes), dtypes, fused.writes, stand_in=stand_in)


def fused_nodes(gm: GraphModule) -> list[tuple[torch.fx.Node, KernelKey]]:
    modules = [(node, gm.get_submodule(node.target)) for node in gm.graph.find_nodes(op="call_module")]
    return [(node, update_of(module)) for node, module in modules if isinstance(module, MultiTensorUpdate)]
