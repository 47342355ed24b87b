"""Calls into Inductor."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.utils import get_metrics_context
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch.fx import GraphModule

from compiled_optim._torch.cpp_casts import patch_precision_casts

# Folding turns `x * ones_like(x)` into `x` itself, even if `x` is then overwritten.
KEEP_TEMPORARIES = {"joint_graph_constant_folding": False}
LIKE_EAGER = {
    **KEEP_TEMPORARIES,
    "emulate_precision_casts": True,  # Kahan summation needs the rounding after each 16-bit op.
    "fallback_random": True,
    "pattern_matcher": False,  # It makes `addmm` of `(a @ b).add(p, alpha=decay)`, and drops `alpha`.
}


def _with_cpu_settings(options: dict[str, Any], inputs: Sequence[Any]) -> dict[str, Any]:
    """Add the vector width and thread count that Inductor would choose, so that its cache goes by them.

    Its cache ignores the width, and on torch 2.12 the count. Code for 16 lanes that is built with 8
    skips half of the elements, and code for fewer threads overruns its array of partial sums.
    """
    from torch._inductor.cpu_vec_isa import pick_vec_isa
    from torch._inductor.utils import parallel_num_threads

    # Choosing the width runs the C++ compiler, which a GPU's graph does not need.
    if not any(isinstance(value, torch.Tensor) and value.is_cpu and value.dim() for value in inputs):
        return options
    return {"cpp.simdlen": pick_vec_isa().bit_width(), "cpp.threads": parallel_num_threads(), **options}


class _Inductor(torch._TorchCompileInductorWrapper):
    def __call__(self, gm: GraphModule, inputs: Sequence[Any]) -> Any:  # type: ignore[override]
        self.config = _with_cpu_settings(self.config, inputs)
        return super().__call__(gm, inputs)


def inductor_backend(options: dict[str, Any], mode: str | None = None) -> Any:
    """What `torch.compile(mode=mode, options=options)` would hand its graphs to."""
    patch_precision_casts()
    return _Inductor(mode, options, None)


def no_autograd_cache() -> Any:
    """A context in which AOTAutograd neither reads nor writes its cache."""
    return torch._functorch.config.patch(enable_autograd_cache=False)


def retaining_buffers() -> Any:
    """A context in which backward graphs are compiled to allow `retain_graph=True`."""
    return torch._functorch.config.patch(donated_buffer=False)


def compile_aten_graph(gm: GraphModule, fakes: Sequence[Any], options: dict[str, Any]) -> Callable[..., Any]:
    """Compile a graph from `make_fx` for the fake tensors that it was traced with."""
    from torch._inductor.compile_fx import compile_fx

    patch_precision_casts()
    if any(isinstance(fake, torch.Tensor) and fake.device.type == "npu" for fake in fakes):
        # Only `torch.compile` itself would otherwise register Huawei's code generator.
        importlib.import_module("torch_npu._inductor")
    # torch 2.7 raises on a cache hit unless metrics are being collected.
    with tracing(TracingContext(detect_fake_mode(fakes))), get_metrics_context():
        return compile_fx(gm, fakes, config_patches=_with_cpu_settings(options, fakes))  # type: ignore[return-value]
