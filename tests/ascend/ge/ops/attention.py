"""CANN's fused attention, in the BNSD layout and without dropout, which is all that sdpa gives a GE graph."""

import math

import torch

from tests.ascend.ge.graph import GraphError
from tests.ascend.ge.ops.dtypes import shared_dtype
from tests.ascend.ge.ops.registry import op

EVERY_TOKEN = 2**31 - 1
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def per_head(tensor, heads):
    return tensor.float().repeat_interleave(heads // tensor.shape[1], 1)


def scores_of(query, key, hidden, *, head_num, input_layout, scale_value, keep_prob, sparse_mode, **attrs):
    """True in `hidden` masks a position out."""
    (batch, heads, length, _), keys = query.shape, key.shape[2]
    if (input_layout, keep_prob, head_num, attrs["pre_tockens"]) != ("BNSD", 1.0, heads, EVERY_TOKEN):
        raise GraphError("only BNSD attention over all earlier tokens, without dropout, is modelled")
    if sparse_mode == 2:  # The mask is only a pattern.
        if not torch.equal(hidden, torch.ones(2048, 2048, dtype=torch.bool).triu(1)):
            raise GraphError("causal attention needs the upper triangle of 2048 x 2048")
        hidden = torch.ones(length, keys, dtype=torch.bool).triu(1)
    elif (sparse_mode, attrs["next_tockens"]) != (0, EVERY_TOKEN):
        raise GraphError(f"sparse_mode {sparse_mode} and bands are not modelled")
    scores = query.float() @ per_head(key, heads).mT * scale_value
    if hidden is None:
        return scores
    if hidden.shape[-2:] != (length, keys) or hidden.shape[:-2] not in (
        (),
        (1, 1),
        (batch, 1),
        (batch, heads),
    ):
        raise GraphError(f"a mask of shape {list(hidden.shape)} is not taken")
    return scores.masked_fill(hidden, -math.inf)


def refuse(*operands):
    if any(operand is not None for operand in operands):
        raise GraphError("a bias, a dropout mask and a padding mask are not modelled")


def weights_of(scores, largest, total):
    return ((scores - largest[..., :1]).exp() / total[..., :1]).nan_to_num(0.0)  # A row may be all hidden.


@op("FlashAttentionScore")
def attention(query, key, value, bias, dropped, padding, hidden, *lengths, **attrs):
    refuse(bias, dropped, padding)
    dtype, scores = shared_dtype([query, key, value], FLOATS), scores_of(query, key, hidden, **attrs)
    largest = scores.amax(-1, keepdim=True)
    total = (scores - largest).exp().sum(-1, keepdim=True)
    result = weights_of(scores, largest, total) @ per_head(value, query.shape[1])
    return largest.expand(-1, -1, -1, 8), total.expand(-1, -1, -1, 8), query.new_empty(0), result.to(dtype)


@op("FlashAttentionScoreGrad")
def attention_grad(
    query, key, value, dy, bias, dropped, padding, hidden, largest, total, _, result, *lengths, **attrs
):
    """Like the kernel, it relies on the forward pass's statistics and result."""
    refuse(bias, dropped, padding)
    dtype, heads = shared_dtype([query, key, value, dy, result], FLOATS), query.shape[1]
    weights, dy = weights_of(scores_of(query, key, hidden, **attrs), largest, total), dy.float()
    d_weights = dy @ per_head(value, heads).mT
    d_scores = weights * (d_weights - (dy * result.float()).sum(-1, keepdim=True)) * attrs["scale_value"]
    shared = d_scores.mT @ query.float(), weights.mT @ dy
    d_key, d_value = (grad.unflatten(1, (key.shape[1], -1)).sum(2).to(dtype) for grad in shared)
    return (d_scores @ per_head(key, heads)).to(dtype), d_key, d_value, query.new_empty(0)
