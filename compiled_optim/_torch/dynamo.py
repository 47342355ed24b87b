"""Pausing and configuring Dynamo, and asking it what it is doing."""

import collections
import contextlib
import ctypes
import inspect
import itertools
import logging
import os
import re
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo.exc import (
    FailOnRecompileLimitHit,
    RestartAnalysis,
    TorchDynamoException,
    TorchRuntimeError,
)
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import TensorVariable
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from compiled_optim._torch.features import ISOLATED_RECOMPILES

# Sets this thread's Dynamo callback, or pauses Dynamo if given None. Returns the previous callback.
set_callback = eval_frame.set_eval_frame
_copies = itertools.count()
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)


def run_in_python(function: Callable[..., Any]) -> None:
    """Keep Dynamo from compiling this function's frame. A traced caller still inlines it."""
    actions = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


def private_copy(function: Any) -> Callable[..., Any]:
    """Copy a function, since Dynamo counts recompilations and guesses dynamic shapes per function."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_copies)}")
    return types.FunctionType(code, function.__globals__)


def untraced(reason: str) -> Callable[[Any], Any]:
    """`torch.compiler.disable`, with the reason where torch takes one."""
    takes_reason = "reason" in inspect.signature(torch.compiler.disable).parameters
    return torch.compiler.disable(reason=reason) if takes_reason else torch.compiler.disable


def run_while_tracing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `function(obj, *constants)` to run at trace time, like `assume_constant_result`.

    Dynamo guards on the identity of `obj`.
    """

    # torch 2.11 and older pass only constants. An `id` is one, and the object is alive during the trace.
    @torch.compiler.assume_constant_result
    def by_address(address: int, *constants: Any) -> Any:
        return function(ctypes.cast(address, ctypes.py_object).value, *constants)

    return lambda owner, *constants: by_address(id(owner), *constants)


def specialised(value: Any) -> Any:
    """Return `value`. Under Dynamo, using it as a dict key makes it a guarded constant."""
    (constant,) = {value: None}
    return constant


def is_being_traced() -> bool:
    """Whether make_fx or a fake tensor mode is active. Both see only torch ops, not our kernels."""
    if not (torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()):
        return False
    return get_proxy_mode() is not None or torch._guards.active_fake_mode() is not None


def _unwrapped(callback: Any) -> Any:
    while inner := getattr(callback, "_torchdynamo_orig_backend", None) or getattr(
        callback, "_torchdynamo_orig_callable", None
    ):
        callback = inner
    return callback


def backend_module(callback: Any) -> str | None:
    """The module that defines the backend behind a Dynamo callback."""
    callback = _unwrapped(callback)
    return getattr(getattr(callback, "compiler_fn", callback), "__module__", None)


def backend_of(callback: Any) -> tuple[str | None, dict[str, Any]]:
    """The name and `options` of the backend behind a Dynamo callback. The name is None if it is unknown."""
    callback = _unwrapped(callback)
    return getattr(callback, "compiler_name", None), getattr(callback, "kwargs", {}).get("options", {})


def tracing_backend() -> tuple[str | None, dict[str, Any]]:
    """`backend_of` the trace that Dynamo is making now."""
    return backend_of(InstructionTranslator.current_tx().output.compiler_fn)


def is_torch_optimizer_file(text: str) -> bool:
    """Whether a path or a stack trace names the file of one of torch.optim's optimizers."""
    return re.search(r"torch[/\\]optim[/\\](?!optimizer|lr_scheduler|swa_utils)\w+\.py", text) is not None


def compile_isolated(function: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    """`torch.compile`, with a separate recompile limit where torch supports that (from 2.13)."""
    options: dict[str, Any] = {"isolate_recompiles": True} if ISOLATED_RECOMPILES.present else {}
    return torch.compile(function, backend=backend, **options)


def raising_errors(raises: bool) -> Any:
    """A context that sets whether Dynamo raises or runs eagerly, on a failure or at its recompile limit."""
    return torch._dynamo.config.patch(suppress_errors=not raises, fail_on_recompile_limit_hit=raises)


@contextlib.contextmanager
def tracing_models(most_graphs: int) -> Iterator[None]:
    """A context in which Dynamo traces stock models whole, up to `most_graphs` times for one function.

    It drops the `warning_once` that transformers adds to loggers, which would break GPT-2's graph. And it
    notices module hooks that are added, and weights that are tied, frozen or unfrozen, after a trace.
    """
    config = torch._dynamo.config
    once = {getattr(logging.Logger, name, None) for name in ("warning_once", "info_once")} - {None}
    settings = {"ignore_logger_methods": config.ignore_logger_methods | once, "recompile_limit": most_graphs}
    settings |= {"skip_nnmodule_hook_guards": False, "skip_no_tensor_aliasing_guards_on_parameters": False}
    settings["skip_tensor_guards_with_matching_dict_tags"] = False
    if hasattr(config, "use_recursive_dict_tags_for_guards"):  # On in torch 2.10. It skips whole modules.
        settings["use_recursive_dict_tags_for_guards"] = False
    if hasattr(config, "trace_autograd_ops"):  # From torch 2.11, for a loss that takes gradients itself.
        settings["trace_autograd_ops"] = True
    with config.patch(settings), _side_effects_in_checkpoints():
        yield


def _side_effects_in_checkpoints() -> Any:
    """Lets a checkpointed layer change Python state in its forward pass, as the `kernels` package does."""
    if hasattr(torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint"):
        return torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)

    def is_in_checkpoint(effects: Any) -> bool:
        graph = effects.output_graph_weakref()
        return bool(graph and graph.current_tx.output.current_tracer.under_activation_checkpoint)

    # torch 2.7 has the mechanism, but no setting for it.
    return mock.patch.object(SideEffects, "should_allow_side_effects_under_checkpoint", is_in_checkpoint)


def deferred_writes() -> tuple[set[int], set[str]]:
    """The Python side effects of the current trace, which Dynamo applies only after the graph has run.

    Returns the `id` of each object, and the names of the attributes that are set on tensors.
    """
    effects = InstructionTranslator.current_tx().output.side_effects
    changed = {
        address for address, variable in effects.id_to_variable.items() if effects.is_modified(variable)
    }
    stores = effects.store_attr_mutations.items()
    return changed, {
        name for variable, names in stores if isinstance(variable, TensorVariable) for name in names
    }


def failure_counts() -> collections.Counter[str]:
    """Counts of the reasons for Dynamo's graph breaks, skipped frames and failures in this process."""
    counters = torch._dynamo.utils.counters
    failures = [m.fail_reason for m in torch._dynamo.utils.get_compilation_metrics() if m.fail_reason]
    return counters["graph_break"] + counters["unimplemented"] + collections.Counter(failures)


@contextlib.contextmanager
def hiding_floats(examples: Iterable[Any]) -> Iterator[None]:
    """Keep the floats that these graph inputs hold from being specialised.

    AOTAutograd has Dynamo specialise every float of the frame that it does not meet in its graph.
    """
    hidden = []
    for example in examples:
        if isinstance(number := getattr(example, "item_memo", None), torch.SymFloat):
            shapes, symbol = number.node.shape_env, number.node._expr
            known = shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val
            if symbol in known:
                hidden.append((known, symbol, known.pop(symbol)))
    try:
        yield
    finally:
        for known, symbol, value in hidden:
            known[symbol] = value


def user_line(stack: Iterable[traceback.FrameSummary] | None) -> str | None:
    """Describe where a stack is in the user's code, or return None.

    That is its innermost frame outside torch and this library, and then the innermost outside any installed
    package.
    """
    frames = [frame for frame in stack or () if not frame.filename.startswith(_LIBRARIES)]
    unpackaged = [frame for frame in frames if "-packages" not in frame.filename]
    chosen = dict.fromkeys(
        f"{frame.filename}, line {frame.lineno}" for frame in (*frames[-1:], *unpackaged[-1:])
    )
    return ", called from ".join(chosen) or None


def takes_gradients(error: Exception) -> bool:
    """Whether Dynamo stopped at a call to `torch.autograd.grad`."""
    return re.search(r"autograd\.grad\b|`grad` in file", str(error)) is not None


def failing_line(error: Exception) -> str | None:
    """Where Dynamo was in the user's code when it raised."""
    return user_line(getattr(error, "real_stack", None))


@contextlib.contextmanager
def user_lines() -> Iterator[list[str]]:
    """Yields a list. On exit, it holds the `user_line` of each graph break inside the context."""
    places, reasons = list[str](), torch._dynamo.utils.graph_break_reasons
    known = len(reasons)
    yield places
    unintended = [reason for reason in reasons[known:] if "graph_break" not in reason.reason]
    places += filter(None, (user_line(reason.user_stack) for reason in unintended))
