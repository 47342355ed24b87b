"""Pausing Dynamo, and asking it who is compiling."""

import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch.fx.experimental.proxy_tensor import get_proxy_mode

# Sets this thread's Dynamo callback, or pauses Dynamo if given None. Returns the previous callback.
set_callback = eval_frame.set_eval_frame
_copies = itertools.count()


def run_in_python(function: Callable[..., Any]) -> None:
    """Keep Dynamo from compiling this function's own frame. A traced caller still inlines it."""
    actions = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


def private_copy(function: Any) -> Callable[..., Any]:
    """Copy a function, since Dynamo counts recompilations and guesses dynamic shapes per function."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_copies)}")
    return types.FunctionType(code, function.__globals__)


def is_being_traced() -> bool:
    """Whether make_fx or fake tensors are active, which see only torch's own ops."""
    return get_proxy_mode() is not None or torch._guards.active_fake_mode() is not None


def backend_of(callback: Any) -> tuple[str | None, dict[str, Any]]:
    """The name and `options` of the backend behind a Dynamo callback. The name is None if it is unknown."""
    while inner := getattr(callback, "_torchdynamo_orig_backend", None) or getattr(
        callback, "_torchdynamo_orig_callable", None
    ):
        callback = inner
    return getattr(callback, "compiler_name", None), getattr(callback, "kwargs", {}).get("options", {})


def tracing_backend() -> tuple[str | None, dict[str, Any]]:
    """`backend_of` the trace that Dynamo is making now."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return backend_of(InstructionTranslator.current_tx().output.compiler_fn)
