"""Ops that torch_npu replaces before autograd, by ops that torchair cannot convert.

While a graph is traced for torchair, they get torch's definitions back. Eager code is not affected.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.tracing import decomposition_of, replaced_in_traces

aten = torch.ops.aten


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, **options: Any,
) -> Any:  # fmt: skip
    """torchair's fused node has no dropout, so that takes math attention. torch_npu sends a bias there."""
    if not dropout_p:
        return NotImplemented
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill(attn_mask.logical_not(), -math.inf)
    return aten._scaled_dot_product_attention_math(
        query, key, value, attn_mask, dropout_p, is_causal, **options
    )[0]


# torch_npu gives each of these a custom backward op.
_COMPOSITES = (aten.repeat_interleave.self_int, aten.kl_div.default, aten.l1_loss.default)
_DEFINITIONS: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.binary_cross_entropy_with_logits.default: decomposition_of(
        aten.binary_cross_entropy_with_logits.default
    ),
    **{op: op.decompose for op in _COMPOSITES},
}


def convertible_ops(inputs: Iterable[Any]) -> Any:
    """The context in which to trace a graph with these inputs."""
    return replaced_in_traces(_DEFINITIONS, {x.device.type for x in inputs if isinstance(x, Tensor)})
