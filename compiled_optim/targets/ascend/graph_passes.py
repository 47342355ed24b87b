"""Our passes inside torchair's backend, for whole graphs that it receives from AOTAutograd."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compiled_optim._torch.tracing import no_autocast
from compiled_optim.passes import (
    decompose_for_torchair,
    fuse_elementwise,
    order_writes,
    run_passes,
    separate_writes,
    unroll_foreach,
)
from compiled_optim.passes.analysis.nodes import dtype_of, value_of
from compiled_optim.passes.ascend.decompose_unconverted import decompose_unconverted
from compiled_optim.passes.fusion.chain_update import fused_nodes
from compiled_optim.passes.splice import call, inline
from compiled_optim.targets.ascend import bridge
from compiled_optim.targets.ascend.attention import convert_attention
from compiled_optim.targets.ascend.device import on_graph_device
from compiled_optim.targets.ascend.kernel import ascend_kernel
from compiled_optim.targets.ascend.traced_ops import convertible_ops
from compiled_optim.targets.base import is_disabled

aten = torch.ops.aten


def install_ascend_passes(config: Any) -> Any:
    """Add our passes to a `torchair.CompilerConfig`, after any pass that it has, and return it.

    Adam's and SGD's updates then become one CANN op per tensor, ops that torchair lacks are
    decomposed, and readers are ordered before in-place writes.

    Example:
        >>> config = co.install_ascend_passes(torchair.CompilerConfig())
        >>> step = torch.compile(optimizer.step, backend=torchair.get_npu_backend(compiler_config=config))
    """
    bridge.check_config(config)
    if not isinstance(config.post_grad_custom_post_pass.value, _AscendPasses):
        config.post_grad_custom_post_pass = _AscendPasses(config.post_grad_custom_post_pass.value)
    return config


def torchair_backend(config: Any, finds_updates: bool = True) -> Callable[..., Any]:
    """torchair's backend with our passes, leaving the caller's config as it is.

    Args:
        finds_updates: False for a graph whose updates are already our kernels.
    """
    torchair = bridge.load_torchair()
    ours = torchair.CompilerConfig()
    if config is not None:
        bridge.check_config(config)
        ours = copy.copy(config)
        vars(ours)["post_grad_custom_post_pass"] = copy.copy(config.post_grad_custom_post_pass)
        # With this on, a graph would keep the addresses of its first run's weights.
        vars(ours)["experimental_config"] = copy.deepcopy(config.experimental_config)
        ours.experimental_config.frozen_parameter = False
    earlier = ours.post_grad_custom_post_pass.value
    earlier = earlier.earlier if isinstance(earlier, _AscendPasses) else earlier
    ours.post_grad_custom_post_pass = _AscendPasses(earlier, finds_updates)
    backend = torchair.get_npu_backend(compiler_config=ours)

    def compile_graph(gm: GraphModule, example_inputs: Sequence[Any]) -> Any:
        devices = {value.device for value in example_inputs if isinstance(value, torch.Tensor)}
        with _on_graph_devices(devices), convertible_ops(example_inputs):
            compiled = backend(gm, example_inputs)

        def run(*inputs: Any) -> Any:
            with _on_graph_devices(devices):
                return compiled(*inputs)

        return run

    return compile_graph


@contextlib.contextmanager
def _on_graph_devices(devices: set[torch.device]) -> Iterator[None]:
    """A context for running GE graphs on these devices. Raises unless they are the host and one NPU."""
    with contextlib.ExitStack() as stack:
        for device in sorted(devices, key=str):
            stack.enter_context(on_graph_device(device))
        yield


class _AscendPasses:
    def __init__(self, earlier: Any, finds_updates: bool = True) -> None:
        self.earlier, self._finds_updates = earlier, finds_updates
        self.__name__ = "compiled_optim"

    def __call__(self, gm: GraphModule, example_inputs: Any, config: Any) -> None:
        if self.earlier is not None:
            self.earlier(gm, example_inputs, config)
        convert_attention(gm)
        if gm.meta.get(bridge.LOWERED) or is_disabled():
            return

        def inline_kernels(gm: GraphModule) -> int:
            return _inline_kernels(gm, config)

        def close_gaps(gm: GraphModule) -> int:
            return decompose_unconverted(gm, bridge.converts)

        passes = (
            separate_writes,  # First, so that the graph again means what its order says.
            unroll_foreach,
            *((fuse_elementwise, inline_kernels) if self._finds_updates else ()),
            *(decompose_for_torchair, close_gaps),
            *(separate_writes, order_writes),  # Last, since they must see every reader and writer.
        )
        # This graph already includes the effects of autograd and autocast.
        with torch.no_grad(), no_autocast():
            run_passes(gm, passes)


def _inline_kernels(gm: GraphModule, config: Any) -> int:
    """Replace each multi-tensor node, which GE lacks, by a copy of the kernel's body for each row."""
    graph, inlined = gm.graph, 0
    node: Any
    for node, update in fused_nodes(gm):
        coefficients: dict[tuple[Any, ...], Any] = {}
        with graph.inserting_before(node):
            for scalars, row in zip(*node.args, strict=True):
                example = value_of(row[0])
                plain = not bridge.may_have_private_format(example)
                kernel = ascend_kernel(update, example.device, config, plain)
                key = (kernel, *scalars)
                if key not in coefficients:
                    coefficients[key] = inline(
                        graph, kernel.prologue, [_exact(scalars[i]) for i in kernel.scalars]
                    )
                inline(graph, kernel.body, [*coefficients[key], *(row[i] for i in kernel.operands)])
                inlined += 1
        graph.erase_node(node)
        gm.delete_submodule(node.target)
    return inlined


def _exact(scalar: Node) -> Node:
    if not isinstance(value_of(scalar), torch.Tensor):
        return call(scalar.graph, aten.scalar_tensor.default, scalar, dtype=torch.float64)
    if dtype_of(scalar) == torch.float64:
        return scalar
    return call(scalar.graph, aten._to_copy.default, scalar, dtype=torch.float64)
