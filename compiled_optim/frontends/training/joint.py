"""Adds the backward pass to a forward graph from Dynamo.

Dynamo traces `torch.autograd.grad` only from torch 2.11. So it is given the forward pass alone, for which it
guards, and `make_fx` then records that graph together with autograd's work. This holds on every release.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from compiled_optim._torch.tensors import version_of
from compiled_optim._torch.tracing import no_autocast, trace_with_autograd
from compiled_optim.frontends.training.recompute import recompute_checkpoints


@torch.compiler.allow_in_graph
def objective(value: Tensor) -> Tensor:
    """Marks, in a graph from Dynamo, the value to differentiate."""
    return value


class Joint(NamedTuple):
    """`graph(*inputs)` returns the forward graph's outputs, and the gradients of the inputs at `trained`."""

    graph: GraphModule
    # An input that the objective does not depend on is left out, since in eager mode it gets no gradient.
    trained: tuple[int, ...]
    grad_dtypes: tuple[torch.dtype, ...]
    # The inputs that the forward pass writes.
    written: tuple[int, ...]

    @property
    def outputs(self) -> int:
        return len(self.graph.graph.output_node().args[0]) - len(self.trained)  # type: ignore[arg-type]

    def split(self, results: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
        return list(results[: self.outputs]), list(results[self.outputs :])


def held_tensors(forward: GraphModule) -> dict[str, Tensor]:
    """The tensors that Dynamo made attributes of its graph. They follow the arguments among the inputs."""
    return {**dict(forward.named_parameters()), **dict(forward.named_buffers())}


def trace_joint(forward: GraphModule, fakes: Sequence[Any]) -> Joint:
    """Trace under the caller's autocast, which backward does not see. `forward` is changed in place."""
    _return_objective(forward)
    recompute_checkpoints(forward)
    names = list(held_tensors(forward))
    count = len(fakes) - len(names)
    wanted = [place for place, fake in enumerate(fakes) if isinstance(fake, Tensor) and fake.requires_grad]
    dtypes: dict[int, torch.dtype] = {}

    def joint(*inputs: Any) -> list[Any]:
        held = dict(zip(names, inputs[count:], strict=True))
        with torch.enable_grad():
            *outputs, loss = torch.func.functional_call(forward, held, inputs[:count])
        with no_autocast():
            grads = torch.autograd.grad(loss, [inputs[place] for place in wanted], allow_unused=True)
        found = {place: grad for place, grad in zip(wanted, grads, strict=True) if grad is not None}
        dtypes.update({place: grad.dtype for place, grad in found.items()})
        return [*(out.detach() if isinstance(out, Tensor) else out for out in outputs), *found.values()]

    versions = {place: version_of(fake) for place, fake in enumerate(fakes) if isinstance(fake, Tensor)}
    graph = trace_with_autograd(joint, fakes)
    for node, fake in zip(graph.graph.find_nodes(op="placeholder"), fakes, strict=True):
        # make_fx stores a copy, which loses the Python float that the input stands for.
        node.meta["val"] = fake
    written = tuple(place for place, version in versions.items() if version_of(fakes[place]) != version)
    return Joint(graph, tuple(dtypes), tuple(dtypes.values()), written)


def _return_objective(forward: GraphModule) -> None:
    """Make the marked value the graph's last output, unless an earlier trace has done so."""
    for mark in forward.graph.find_nodes(op="call_function", target=objective):
        output: Any = forward.graph.output_node()
        output.args = ((*output.args[0], mark),)
        mark.replace_all_uses_with(mark.all_input_nodes[0])
        forward.graph.erase_node(mark)
    forward.recompile()
