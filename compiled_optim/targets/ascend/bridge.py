"""Everything that touches torchair or torch_npu, imported on first use: converters and lowering."""

import functools
import importlib.util
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from compiled_optim._torch.tracing import FakeTensorMode, isolated, static_example, tree_leaves
from compiled_optim.ir.cann_ops import APPLY_ADAM_W, APPLY_MOMENTUM, COPY_AFTER
from compiled_optim.passes.analysis.nodes import call_signature, value_of
from compiled_optim.passes.ascend.decompose_for_torchair import decompose_for_torchair
from compiled_optim.passes.ascend.order_writes import order_writes
from compiled_optim.passes.ascend.separate_writes import separate_writes
from compiled_optim.passes.splice import trace
from compiled_optim.targets.ascend.reduce_max import register_reduce_max

# Marks a graph that our passes have already been through.
LOWERED = "compiled_optim_lowered"
# NCHW, NHWC, ND, NCDHW: the formats whose memory is the plain row-major array.
_PLAIN_FORMATS = (0, 1, 2, 30)
# The calls that torchair has converted. A refusal is not kept, since a converter may be registered later.
_converted: set[str] = set()


@functools.cache
def load_torchair() -> Any:
    # torchair's import installs handlers that end by ignoring the signal, so a job could not be stopped.
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        if "torchair" not in sys.modules and importlib.util.find_spec("torchair") is None:
            importlib.import_module("torch_npu")  # It ships torchair, and makes it importable.
        torchair = importlib.import_module("torchair")
        _register_converters(torchair)  # torch_npu puts the real import off until this first use.
        register_reduce_max(torchair)
    except ImportError as error:
        raise ImportError(
            "The ascend target needs torchair, which ships in torch_npu. On a machine with CANN, pip install "
            f"the torch_npu of your torch's release: docs/ascend.md has the steps. ({error})"
        ) from error
    finally:
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)
    return torchair


def check_config(config: Any) -> None:
    if not isinstance(config, load_torchair().CompilerConfig):
        raise TypeError(f"Expected a torchair.CompilerConfig, but got {type(config).__name__}")
    if config.mode.value != "max-autotune":
        raise ValueError(
            f'Only torchair\'s "max-autotune" mode uses fused CANN ops, not {config.mode.value!r}'
        )


def lower(
    function: Callable[..., Any], inputs: Sequence[torch.Tensor], config: Any, orders_writes: bool = False
) -> Callable[..., Any]:
    """`function` as a GE graph for tensors like `inputs`. It has no guards, and loads when first called.

    Within one kernel, reads already come before writes. `orders_writes` is for kernels that share operands.
    """
    with isolated(), FakeTensorMode():
        fakes = [torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in inputs]
        gm: GraphModule = trace(lambda *args: function(*args) or (), fakes, functionalise=False)
        decompose_for_torchair(gm)  # Maxima over blocks and rows join a kernel's body only in this trace.
        if orders_writes:
            separate_writes(gm)
            order_writes(gm)
        gm.recompile()
        gm.meta[LOWERED] = True
        return load_torchair().get_compiler(config)(gm, fakes)


def converts(node: Node) -> bool:
    """Whether torchair converts this call. Nothing is handed to CANN."""
    inputs = node.all_input_nodes
    if node.target.namespace not in ("aten", "prims"):  # type: ignore[union-attr]
        return True  # Nothing else has a decomposition.
    torchair = load_torchair()
    try:
        with isolated(), FakeTensorMode():
            fakes = {n: static_example(value_of(n)) for n in inputs}
            # A process's graphs repeat most of each other's calls, and a trial takes milliseconds.
            if (signature := call_signature(node, fakes.__getitem__)) in _converted:
                return True
            tensors = [n for n in inputs if isinstance(fakes[n], torch.Tensor)]

            def alone(*values: torch.Tensor) -> list[torch.Tensor]:
                args: Any = map_arg(
                    (node.args, node.kwargs), {**fakes, **dict(zip(tensors, values, strict=True))}.__getitem__
                )
                results = tree_leaves(node.target(*args[0], **args[1]))  # type: ignore[operator]
                return [result for result in results if isinstance(result, torch.Tensor)]

            examples = [fakes[n] for n in tensors]
            torchair.get_compiler(torchair.CompilerConfig())(
                trace(alone, examples, functionalise=False), examples
            )
    except Exception:  # Converters refuse with errors of every type.
        return False
    _converted.add(signature)
    return True


def has_fp8(device: torch.device) -> bool:
    """Whether the chip has fp8 casts. It goes by the name, since torchair lowers such a cast for any chip."""
    name = torch.get_device_module(device).get_device_name(device) if device.type == "npu" else ""
    return "950" in name or "910_95" in name


def private_format(tensor: torch.Tensor) -> int | None:
    """The tensor's format if it is not plain row-major memory."""
    found = sys.modules["torch_npu"].get_npu_format(tensor) if tensor.device.type == "npu" else None
    return None if found is None or found in _PLAIN_FORMATS else int(found)


def current_stream(device: torch.device) -> int:
    return torch.get_device_module(device).current_stream(device).npu_stream if device.type == "npu" else 0


def may_have_private_format(tensor: torch.Tensor) -> bool:
    """Whether a traced tensor, which does not record its format, could have a private one."""
    return tensor.dim() >= 2 and allows_private_formats(tensor.device)


def allows_private_formats(device: torch.device) -> bool:
    if device.type != "npu":
        return False
    return sys.modules["torch_npu"]._C._npu_getOption("ALLOW_INTERNAL_FORMAT") == b"enable"


def _register_converters(torchair: Any) -> None:
    ge = importlib.import_module("torchair.ge")

    # The order of each dict is the order of the CANN prototype's operands.
    @torchair.register_fx_node_ge_converter(APPLY_ADAM_W)
    def adam_w(
        param: Any, m: Any, v: Any, grad: Any, lr: Any, decay: Any, beta1: Any, beta2: Any, eps: Any,
        meta_outputs: Any = None,
    ) -> Any:  # fmt: skip
        power = ge.Const(0.0, dtype=ge.DataType.DT_FLOAT)
        inputs = {
            **{"var": param, "m": m, "v": v, "beta1_power": power, "beta2_power": power, "lr": lr},
            **{"weight_decay": decay, "beta1": beta1, "beta2": beta2, "epsilon": eps, "grad": grad},
            "max_grad_norm": None,
        }
        attrs = {"amsgrad": ge.attr.Bool(False), "maximize": ge.attr.Bool(False)}
        return ge.custom_op("ApplyAdamW", inputs=inputs, outputs=["var", "m", "v"], attrs=attrs)

    @torchair.register_fx_node_ge_converter(APPLY_MOMENTUM)
    def momentum_d(
        param: Any, buffer: Any, grad: Any, lr: Any, momentum: Any, nesterov: bool, meta_outputs: Any = None
    ) -> Any:
        inputs = {"var": param, "accum": buffer, "lr": lr, "grad": grad, "momentum": momentum}
        attrs = {"use_nesterov": ge.attr.Bool(nesterov), "use_locking": ge.attr.Bool(False)}
        return ge.custom_op("ApplyMomentumD", inputs=inputs, outputs=["var", "accum"], attrs=attrs)

    @torchair.register_fx_node_ge_converter(COPY_AFTER)
    def copy_after(tensor: Any, earlier: list[Any], meta_outputs: Any = None) -> Any:
        return ge.Clone(tensor, dependencies=earlier)
