"""The `Update` behind a multi-tensor node, which is how a foreign chain reaches the targets."""

import copy
from dataclasses import dataclass, field

import torch
from torch.fx import GraphModule

from compiled_optim.kernel.fused import MultiTensorUpdate
from compiled_optim.kernel.update import Update
from compiled_optim.passes.explicit import ExplicitArithmetic
from compiled_optim.passes.nodes import is_scalar, value_of


@dataclass(frozen=True)
class ChainFormula:
    signature: str
    arithmetic: ExplicitArithmetic = field(compare=False)

    def __call__(self, *inputs: torch.Tensor) -> None:
        copy.copy(self.arithmetic).run(*inputs)  # An interpreter keeps the state of its run.

    def __str__(self) -> str:
        return f"chain of {len(self.arithmetic.ops)} ops"


def update_of(fused: MultiTensorUpdate) -> Update:
    inputs = fused.chain.graph.find_nodes(op="placeholder")
    dtypes = tuple(value_of(node).dtype for node in inputs if not is_scalar(node))
    formula = ChainFormula(fused.signature, ExplicitArithmetic(fused.chain, exact_scalars=True))
    return Update(formula, len(inputs) - len(dtypes), dtypes, fused.writes)


def fused_nodes(gm: GraphModule) -> list[tuple[torch.fx.Node, Update]]:
    modules = [(node, gm.get_submodule(node.target)) for node in gm.graph.find_nodes(op="call_module")]
    return [(node, update_of(module)) for node, module in modules if isinstance(module, MultiTensorUpdate)]
