"""Makes CPU tensors trace to the ops that an NPU's do.

The schemas and fake kernels are torch_npu's own, read from its wheel. The code that picks the ops is C++, in
op-plugin, so it is restated here. Real tensors keep the CPU's kernels, and are the independent reference.

Of the other ops that torch_npu replaces before autograd, `argsort`, `contiguous` and `one_hot` trace as
torch's do. Those for recurrent layers, FFTs and linear algebra are not modelled.
"""

import ast
import contextlib
import functools
import math
import re
import warnings

import torch
from torch._subclasses.fake_tensor import is_fake

aten, npu = torch.ops.aten, torch.ops.npu
EVERY_TOKEN, MASK_SIZE, LEFT_UP_CAUSAL = 2**31 - 1, 2048, 2
# An A3 picks the same ops as an A2.
CHIPS = ("A2", "950")
# Each op, with the name of its fake kernel in the wheel.
FAKE_KERNELS = {
    "npu_fusion_attention": "npu_fusion_attention_forward",
    "npu_fusion_attention_grad": "npu_fusion_attention_backward",
    "npu_fusion_attention_v3": "npu_fusion_attention_forward_v3",
    "npu_fusion_attention_grad_v3": "npu_fusion_attention_backward_v3",
    "_npu_dtype_cast": "_npu_dtype_cast_meta",
    "_npu_dtype_cast_backward": "_npu_dtype_cast_backward_meta",
    "npu_gather_backward": "npu_gather_backward__meta",
    "repeat_interleave_backward_int": "npu_repeat_interleave_backward_int_meta",
    "kl_div_backward": "kl_div_backward_meta",
    "l1_loss_backward": "npu_l1_loss_backward_meta",
    # torchair's files load only if these exist too.
    "npu_dtype_cast": "npu_dtype_cast_meta",
    "npu_dtype_cast_backward": "npu_dtype_cast_backward_meta",
    # The wheel has none, so no graph can hold it.
    "npu_binary_cross_entropy_with_logits_backward": None,
}
_libraries = []


def define(folder):
    """Define the ops. torchair looks for them when it is imported."""
    schemas, kernels = (folder / "npu_native_functions_by_codegen.yaml").read_text(), _functions(folder)
    _libraries.extend([library := torch.library.Library("npu", "DEF"), torch.library.Library("aten", "IMPL")])
    for name, fake in FAKE_KERNELS.items():
        schema, fields = re.search(rf"func: ({name}\(.*)\n((?:  .*\n)*)", schemas).groups()
        library.define(schema, tags=[torch.Tag.nondeterministic_seeded] * ("nondeterministic" in fields))
        if name.endswith("_v3"):
            torch.library.register_fake(f"npu::{name}", kernels[fake], lib=library)
        elif fake is not None:
            library.impl(name, kernels[fake], "Meta")
    _libraries[-1].impl("matmul_backward", kernels["matmul_backward_meta"], "Meta")
    for end in ("", "_v3"):
        library.impl(f"npu_fusion_attention{end}", functools.partial(_attention, end), "Autograd")


def _functions(folder):
    """The wanted functions of the wheel's files, which cannot be imported without CANN."""
    wanted = {*FAKE_KERNELS.values(), "matmul_backward_meta", "_matmul_get_output_size"}
    found = {"torch": torch, "_warn_npu_fusion_attention_compile_once": lambda: None}
    for file in folder.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.FunctionDef) and node.name in wanted:
                node.decorator_list = []
                exec(compile(ast.Module([node], []), file, "exec"), found)
    return found


class _WithGradient(torch.autograd.Function):
    """A line of op-plugin's derivatives.yaml: `forward()` is the op, and `backward` takes its results."""

    @staticmethod
    def forward(ctx, forward, backward, *tensors):
        with torch._C._AutoDispatchBelowAutograd():
            results = forward()
        results = results if isinstance(results, tuple) else (results,)
        ctx.backward, ctx.results = backward, [None if torch.is_tensor(r) else r for r in results]
        ctx.save_for_backward(*tensors, *[r if torch.is_tensor(r) else None for r in results])
        ctx.mark_non_differentiable(*filter(torch.is_tensor, results[1:]))
        ctx.set_materialize_grads(False)
        return results if len(results) > 1 else results[0]

    @staticmethod
    def backward(ctx, grad, *_):
        saved, count = ctx.saved_tensors, len(ctx.needs_input_grad) - 2
        results = [number if t is None else t for t, number in zip(saved[count:], ctx.results, strict=True)]
        grads = ctx.backward(grad, results, ctx.needs_input_grad[2:], *saved[:count])
        return None, None, *grads, *[None] * (count - len(grads))


def _attention(end, *args, **kwargs):
    op = getattr(npu, f"npu_fusion_attention{end}").default
    given = {**dict(zip((own.name for own in op._schema.arguments), args, strict=False)), **kwargs}
    tensors = {name: given.pop(name, None) for name in ("query", "key", "value", "pse", "atten_mask")}
    given["scale_value"] = given.pop("scale", 1.0)

    def backward(grad, results, needs, *saved):
        names = "attention_in", "softmax_max", "softmax_sum", "softmax_in", "seed", "offset", "numels"
        known = {**dict(zip(tensors, saved, strict=True)), **dict(zip(names, results, strict=False))}
        return getattr(npu, f"npu_fusion_attention_grad{end}")(dy=grad, **given, **known)[:3]

    return _WithGradient.apply(lambda: op(*args, **kwargs), backward, *tensors.values())


def _sdpa(
    chip, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    # As plain numbers, which fixes any symbolic size.
    batch, heads, length, width = map(int, query.shape) if query.dim() == 4 else [0] * 4
    is_bool = attn_mask is None or attn_mask.dtype == torch.bool
    if not (heads and is_bool and width <= 512) or (query.dtype == torch.float32 and width % 4):
        if attn_mask is not None and is_bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -math.inf)
        return aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    hidden, plane = None, (length, int(key.shape[2]))
    if is_causal:
        assert attn_mask is None
        hidden = torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.bool).triu(1)
    elif attn_mask is not None:
        is_taken = tuple(map(int, attn_mask.shape)) in _mask_shapes(batch, heads, plane)
        hidden = (attn_mask if is_taken else attn_mask.expand(batch, heads, *plane)).logical_not()
    return (npu.npu_fusion_attention if chip == "950" else npu.npu_fusion_attention_v3)(
        *(query, key, value, heads, "BNSD"),
        atten_mask=hidden,
        scale=width**-0.5 if scale is None else scale,
        keep_prob=1 - dropout_p,
        next_tockens=0 if is_causal else EVERY_TOKEN,
        inner_precise=2 if attn_mask is not None and length > 1 else 0,
        sparse_mode=LEFT_UP_CAUSAL if is_causal else 0,
    )[0]


def _mask_shapes(batch, heads, plane):
    return plane, (batch, heads, *plane), (batch, 1, *plane), (1, 1, *plane)


def _matmul(left, right):
    def backward(grad, results, needs, left, right):
        return aten.matmul_backward(grad, left, right, list(needs))

    return _WithGradient.apply(lambda: aten.matmul(left, right).clone(), backward, left, right)


def _softmax(x, dim, dtype=None):
    if dtype not in (None, old := x.dtype):
        cast = functools.partial(npu._npu_dtype_cast, x, dtype)
        x = _WithGradient.apply(cast, lambda grad, *_: [npu._npu_dtype_cast_backward(grad, old)], x)
    return aten._softmax(x, dim, False)


def _scattered(grad, shape, dim, index, sparse_grad):
    return grad.new_zeros(shape).scatter_add(dim, index, grad)


def _gather(x, dim, index, *, sparse_grad=False, gradient=None):
    def backward(grad, results, needs, x, index):
        return [(gradient or npu.npu_gather_backward)(grad, x.shape, dim, index, sparse_grad)]

    return _WithGradient.apply(lambda: aten.gather(x, dim, index), backward, x, index)


def _repeat_interleave(x, repeats, dim=None, **options):
    def backward(grad, results, needs, x):
        return [npu.repeat_interleave_backward_int(grad, x, repeats, dim)]

    return _WithGradient.apply(lambda: aten.repeat_interleave(x, repeats, dim).clone(), backward, x)


def _loss(op, gradient):
    def loss(x, target, *args, **kwargs):
        def backward(grad, results, needs, x, target):
            return [gradient(grad, x, target, *args, **kwargs)]

        return _WithGradient.apply(lambda: op(x, target, *args, **kwargs), backward, x, target)

    return loss


def _overrides(chip):
    return {
        aten.scaled_dot_product_attention.default: functools.partial(_sdpa, chip),
        aten.matmul.default: _matmul,
        aten.softmax.int: _softmax,
        aten.gather.default: _gather,
        aten.repeat_interleave.self_int: _repeat_interleave,
        aten.kl_div.default: _loss(aten.kl_div, npu.kl_div_backward),
        aten.l1_loss.default: _loss(aten.l1_loss, lambda g, x, y, how=1: npu.l1_loss_backward(g, x, y, how)),
        aten.binary_cross_entropy_with_logits.default: _loss(
            aten.binary_cross_entropy_with_logits,
            lambda g, x, y, weight=None, positive=None, how=1: (
                npu.npu_binary_cross_entropy_with_logits_backward(g, x, y, weight, positive, how)
            ),
        ),
    }


def _in_traces(op, override, *args, **kwargs):
    if is_fake(args[0]):
        return override(*args, **kwargs)
    if op is aten.gather.default:
        return _gather(*args, **kwargs, gradient=_scattered)
    if op is aten.binary_cross_entropy_with_logits.default:
        return torch._decomp.decomposition_table[op](*args, **kwargs)
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@contextlib.contextmanager
def traced_as_on(chip):
    overrides = _overrides(chip)
    try:
        with torch.library._scoped_library("aten", "IMPL") as library:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                for op, override in overrides.items():
                    library.impl(op, functools.partial(_in_traces, op, override), "AutogradCPU")
                    op._dispatch_cache.clear()
            yield
    finally:
        for op in overrides:
            op._dispatch_cache.clear()
