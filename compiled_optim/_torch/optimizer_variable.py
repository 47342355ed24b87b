"""Corrects how Dynamo models an optimizer, for our backend and our optimizers only.

Left alone, Dynamo drops writes to an optimizer's attributes, runs `_init_group` only while it traces, and
shows every group as capturable, which it then stores in any group that the traced code changes.
"""

import inspect
import math
import operator
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import (
    BuiltinVariable,
    LazyVariableTracker,
    SymNodeVariable,
    TorchInGraphFunctionVariable,
    UserDefinedObjectVariable,
    VariableTracker,
    builder,
)
from torch._dynamo.variables.optimizer import ArgMappingException, OptimizerVariable

from compiled_optim._torch.dynamo import backend_module, is_torch_optimizer_file, tracing_backend
from compiled_optim._torch.scalar_writes import keep_scalar_writes


class _PatchedOptimizerVariable(OptimizerVariable):
    def _set_capturable(self, tx: Any) -> None:
        # torch's steps need this to avoid `.item()`. Each is a separate graph, and changes no group.
        if is_torch_optimizer_file(tx.f_code.co_filename):
            super()._set_capturable(tx)

    def graph_break_if_pending_mutation(self, tx: Any) -> None:
        # The shortcut for `_init_group` starts here. With this error, Dynamo traces the method instead.
        code = inspect.unwrap(self.value._init_group).__code__  # type: ignore[attr-defined]
        if not is_torch_optimizer_file(code.co_filename):
            raise ArgMappingException
        super().graph_break_if_pending_mutation(tx)

    def var_getattr(self, tx: Any, name: str) -> Any:
        if name == "state":
            # Visit the groups first: a weight first seen as a key of `state` has its gradient guarded by
            # identity. Doing it only here spares code that reads just the groups, such as a scheduler.
            LazyVariableTracker.realize_all(self.var_getattr(tx, "param_groups"))
        # torch 2.10 to 2.13 mistake any substring of "_init_group", as in `self.t`, for that method.
        owner = OptimizerVariable if name in ("_init_group", "param_groups") else UserDefinedObjectVariable
        return owner.var_getattr(self, tx, name)

    def tp_getattro_impl(self, tx: Any, name: str) -> Any:
        """What torch 2.16 calls in place of `var_getattr`."""
        if name == "state":
            LazyVariableTracker.realize_all(self.tp_getattro_impl(tx, "param_groups"))
        return super().tp_getattro_impl(tx, name)  # type: ignore[misc]


def _variable_for(optimizer: Any, **kwargs: Any) -> Any:
    if not _is_ours(optimizer):
        return OptimizerVariable(optimizer, **kwargs)
    variable = _PatchedOptimizerVariable(optimizer, **kwargs)
    return InstructionTranslator.current_tx().output.side_effects.track_object_existing(optimizer, variable)


def _is_ours(optimizer: Any) -> bool:
    """Whether our backend compiles this trace, or the optimizer has one of our classes or compiled steps."""
    names = [tracing_backend()[0], *(cls.__module__ for cls in type(optimizer).__mro__)]
    return any(map(_is_our_name, names)) or any(key.startswith("_compiled_optim") for key in vars(optimizer))


def _is_our_name(name: str | None) -> bool:
    return str(name).partition(".")[0] == "compiled_optim"


def _is_our_trace(output: Any) -> bool:
    """Whether a backend of ours compiles Dynamo's `OutputGraph`, or it has met an optimizer of ours."""
    return _is_our_name(backend_module(output.compiler_fn)) or any(
        type(variable) is _PatchedOptimizerVariable
        for variable in output.side_effects.id_to_variable.values()
    )


def _power(self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Trace `math.pow` of a step count as `**`. Otherwise Dynamo recompiles for each value of the count."""
    is_symbolic = len(args) == 2 and any(isinstance(arg.realize(), SymNodeVariable) for arg in args)
    if not is_symbolic or not _is_our_name(tracing_backend()[0]):
        return None  # Dynamo goes on as usual.
    base = BuiltinVariable(operator.mul).call_function(tx, [args[0], VariableTracker.build(tx, 1.0)], {})
    return BuiltinVariable(operator.pow).call_function(tx, [base, args[1]], {})


@torch.compiler.disable  # A traced function may make an optimizer.
def patch_optimizer_tracing() -> None:
    """Install the patches. A backend cannot: it never sees a frame like `self.calls += 1; super().step()`."""
    builder.OptimizerVariable = _variable_for  # type: ignore[assignment, misc]
    TorchInGraphFunctionVariable._get_handlers().setdefault(math.pow, _power)
    keep_scalar_writes(_is_our_trace)
