"""GE converters for the fused attention that `scaled_dot_product_attention` becomes on an NPU.

A2 and A3 call `npu_fusion_attention_v3`, which torchair cannot convert. The 950 calls `npu_fusion_attention`,
whose converters drop a bias silently and give the gradient one result too few. Both are the same CANN op.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from compiled_optim._torch.tracing import named_arguments
from compiled_optim.targets.ascend.bridge import load_torchair

# The ops that torchair has converters for. Each has a twin whose name ends in "_v3".
_OPS = ("npu_fusion_attention", "npu_fusion_attention_grad")
# The node that torchair makes has no place for these.
_REFUSED = ("pse", "sink", "dropout_mask", "softmax_layout")
# Only dropout reads these, and torchair refuses dropout.
_UNREAD = ("seed", "offset", "numels")


def convert_attention(gm: GraphModule) -> None:
    """Register the converters, if this graph is the first to need them."""
    if any(str(node.target).startswith(f"npu.{_OPS[0]}") for node in gm.graph.nodes):
        _register()


@functools.cache
def _register() -> None:
    # torchair imports these when it first misses a converter, and would then replace ours.
    importlib.import_module("torchair._ge_concrete_graph.ge_converter.custom")
    for name in _OPS:
        stock = getattr(torch.ops.npu, name).default._ge_converter
        for twin in filter(None, (getattr(torch.ops.npu, name + end, None) for end in ("", "_v3"))):
            load_torchair().register_fx_node_ge_converter(twin.default)(_converter(twin.default, stock))


def _converter(op: Any, stock: Callable[..., Any]) -> Callable[..., Any]:
    ge = importlib.import_module("torchair.ge")

    def convert(*args: Any, meta_outputs: Any = None, **kwargs: Any) -> tuple[Any, ...]:
        given = named_arguments(op, args, kwargs)
        for name in _REFUSED:
            if (value := given.get(name)) is not None and not (isinstance(value, str) and not value):
                raise NotImplementedError(f"{op} cannot be converted with {name}")
        taken = {name: value for name, value in given.items() if name not in (*_REFUSED, *_UNREAD)}
        if len(results := stock(**taken)) == len(meta_outputs):
            return results
        # After the CANN op's four results come dropout's seed and offset, or the sink's gradient.
        return (*results[:4], *(ge.Const(0, dtype=ge.DataType.DT_INT64) for _ in meta_outputs[4:]))

    return convert
