"""Gives the CPU's autocast an NPU's lists, from torch_npu's AutoCastOps.cpp, for real tensors too."""

import contextlib
import functools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# The CPU's own kernels stay for these, since both lists have them under the same policy.
LOWER_PRECISION = [
    "_convolution", "_convolution.deprecated", "conv1d", "conv2d", "conv3d", "conv_tbc",
    "conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input", "prelu", "addmm", "matmul",
    "mm", "linear", "addbmm", "baddbmm", "bmm", "scaled_dot_product_attention",
]  # fmt: skip
MORE_LOWER_PRECISION = ["convolution", "addmv", "addr", "einsum", "mv", "chain_matmul", "linalg_multi_dot"]
FP32 = [
    "acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log2", "log1p", "reciprocal",
    "rsqrt", "sinh", "tan", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", "softplus",
    "layer_norm", "native_layer_norm", "group_norm", "cosine_similarity", "poisson_nll_loss",
    "cosine_embedding_loss", "nll_loss", "nll_loss2d", "hinge_embedding_loss", "kl_div", "l1_loss",
    "smooth_l1_loss", "huber_loss", "mse_loss", "margin_ranking_loss", "multilabel_margin_loss",
    "soft_margin_loss", "triplet_margin_loss", "multi_margin_loss", "binary_cross_entropy_with_logits",
    "dist", "pdist", "cdist", "renorm", "logsumexp",
]  # fmt: skip
# Unless the call names a dtype.
FP32_RESULT = [
    "prod", "prod.dim_int", "softmax.int", "log_softmax.int", "cumprod", "cumsum", "linalg_vector_norm",
    "sum", "sum.dim_IntList",
]  # fmt: skip
WIDEST = [
    "addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "grid_sampler", "index_put", "tensordot",
    "scatter_add",
]  # fmt: skip
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


def _is_eligible(value):
    return torch.is_tensor(value) and value.is_floating_point() and value.dtype != torch.float64


def _cast(op, dtype_of, *args, **kwargs):
    dtype = dtype_of([value.dtype for value in tree_leaves((args, kwargs)) if _is_eligible(value)])
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        args, kwargs = tree_map_only(_is_eligible, lambda tensor: tensor.to(dtype), (args, kwargs))
        return op(*args, **kwargs)


def _with_fp32_result(op, *args, **kwargs):
    if _is_eligible(args[0]) and not any(isinstance(v, torch.dtype) for v in (*args, *kwargs.values())):
        kwargs["dtype"] = torch.float32
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return op(*args, **kwargs)


def _kernels():
    def op(name):
        packet, _, overload = name.partition(".")
        return getattr(getattr(torch.ops.aten, packet), overload or "default")

    def lower(dtypes):
        return torch.get_autocast_dtype("cpu")

    policies = (
        (MORE_LOWER_PRECISION, lower),
        (FP32, lambda dtypes: torch.float32),
        (WIDEST, lambda dtypes: torch.float32 if torch.float32 in dtypes else lower(dtypes)),
    )
    on_the_cpu = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU")
    names = [name.removeprefix("aten::") for name in on_the_cpu if name.startswith("aten::")]
    return {
        **{name: torch.library.fallthrough_kernel for name in names if name not in LOWER_PRECISION},
        **{name: functools.partial(_cast, op(name), dtype) for listed, dtype in policies for name in listed},
        **{name: functools.partial(_with_fp32_result, op(name)) for name in FP32_RESULT},
    }


@contextlib.contextmanager
def as_on_an_npu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, kernel in _kernels().items():
                library.impl(name, kernel, "AutocastCPU")
        yield
