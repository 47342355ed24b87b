"""Lets traced code run a plain Python call after its graph: at a graph break, or just before it returns."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.bytecode_transformation import create_call_function, create_instruction
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import GradModeVariable, UserFunctionVariable, UserMethodVariable

# Instructions that only move values which the frame already holds. They match by prefix.
_MOVES = (
    *("NOP", "EXTENDED_ARG", "PRECALL", "POP_TOP", "POP_BLOCK", "DUP_TOP", "ROT_", "SWAP"),
    *("LOAD_CONST", "LOAD_FAST", "STORE_FAST", "BUILD_TUPLE"),
)
_CALLS = ("CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX")
# In torch 2.16, the second is not a subclass of the first.
_PLAIN_CALLEES = (UserFunctionVariable, UserMethodVariable)


def _innermost() -> Any:
    return InstructionTranslator.current_tx().output.current_tx


@torch.compiler.assume_constant_result
def may_break_graph() -> bool:
    """Whether a graph break is allowed here. It is not with `fullgraph=True` or `error_on_graph_break`."""
    frame = _innermost()
    return not (frame.one_graph or getattr(frame, "error_on_graph_break", False))


@torch.compiler.assume_constant_result
def ends_the_trace() -> bool:
    """Whether the trace ends as soon as the calling function returns.

    Its callers may only leave `no_grad` or `enable_grad`, and return values that they already hold.
    """
    frame, callees = _innermost(), _callees()
    if frame.export or not getattr(torch._dynamo.config, "replay_side_effects", True):
        return False
    while (caller := getattr(frame, "parent", None)) is not None:
        callee = callees.get(id(caller))
        # Anything between two frames, such as `map` or `torch.cond`, may do more or call again.
        is_direct = isinstance(callee, _PLAIN_CALLEES) and callee.get_code() is frame.f_code
        if not (is_direct and caller.current_instruction.opname in _CALLS and _only_returns(caller)):
            return False
        frame = caller
    return frame is InstructionTranslator.current_tx()


def _callees() -> dict[int, Any]:
    """Maps each traced frame's `id` to the function that it is calling, read from Dynamo's Python stack."""
    callees, frame = {}, inspect.currentframe()
    while frame is not None:
        if frame.f_code is InstructionTranslatorBase.call_function.__code__:
            callees[id(frame.f_locals["self"])] = frame.f_locals["fn"].realize()
        frame = frame.f_back
    return callees


def _only_returns(frame: Any) -> bool:
    """Whether the rest of a frame's bytecode only leaves grad-mode contexts and returns."""
    # Each `with` block makes one call on the way out, so any call beyond these is something else.
    exits = sum(
        type(value) is symbolic_convert.WithExitFunctionVariable and type(value.ctx) is GradModeVariable
        for value in frame.stack
    )
    index = frame.instruction_pointer
    while (name := frame.instructions[index].opname) not in ("RETURN_VALUE", "RETURN_CONST"):
        if name == "JUMP_FORWARD":
            index = frame.indexof[frame.instructions[index].target]
        elif name.startswith(_MOVES) or name in _CALLS:
            exits -= name in _CALLS
            index += 1
        else:
            return False
    return exits == 0


def call_last(function: Callable[..., Any], *arguments: Any) -> None:
    """Have the compiled function make this call after its graph and its Python side effects.

    That keeps the order only if `ends_the_trace`. Dynamo must not be set to compile `function`.
    """
    _append_call()


@torch.compiler.assume_constant_result
def _append_call() -> None:
    frame = _innermost()
    function, arguments = frame.symbolic_locals["function"], frame.symbolic_locals["arguments"].items
    output, effects = frame.output, frame.output.side_effects
    replay, is_appended = effects.codegen_update_mutated, False

    def replay_and_call(code: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal is_appended
        # Load the arguments before the side effects, which may rebind the names that they are found by.
        code.add_push_null(lambda: code(function))
        code.foreach(arguments)
        replay(code, *args, **kwargs)
        code.extend_output([*create_call_function(len(arguments), False), create_instruction("POP_TOP")])
        is_appended = True

    def require_appended() -> None:
        if output.should_exit and not is_appended:
            raise RuntimeError(f"torch {torch.__version__} dropped a step. Compile without fullgraph=True")

    # These patches last for this trace only. Dynamo skips the first method if `is_empty()` is true.
    effects.codegen_update_mutated, effects.is_empty = replay_and_call, lambda: False
    output.add_cleanup_hook(require_appended)
