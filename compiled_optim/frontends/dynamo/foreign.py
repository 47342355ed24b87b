"""`compile_step` for an optimizer that has no rule: Dynamo traces its step for our backend."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compiled_optim._torch.dynamo import compile_isolated, failure_counts, raising_errors, user_lines
from compiled_optim._torch.optimizer import mark_stepped, prevent_scheduler_wrapping
from compiled_optim._torch.tensors import version_of
from compiled_optim.frontends.dynamo.clip_in_place import clipping_first
from compiled_optim.frontends.dynamo.compiled_graph import RecordingBackend
from compiled_optim.frontends.dynamo.undo import checkpoint
from compiled_optim.state.groups import params_of
from compiled_optim.state.shards import local
from compiled_optim.state.stock import LEFT_TO_TORCH, without_hooks
from compiled_optim.step.execute import Executor
from compiled_optim.targets.base import is_disabled

# Where torch.optim breaks the graph on purpose, or calls the closure.
_HARMLESS = ("torch._dynamo.graph_break", "Skip calling `torch.compiler.disable()`d function")


def make_step(
    original: Callable[..., Any], executor: Executor | None, max_grad_norm: float | None, skips: bool
) -> Callable[..., Any]:
    """A `step(optimizer, ...)` that runs `original(optimizer, ...)`: compiled, if there is an executor."""
    plain = compiled = clipping_first(original, max_grad_norm, skips)
    untraceable = _why_left_to_torch(original)
    if executor is not None and untraceable is None:
        compiled = _CompiledStep(without_hooks(original), executor).run
        if hasattr(original, "hooked"):
            compiled = torch.optim.Optimizer.profile_hook_step(compiled)
        compiled = clipping_first(compiled, max_grad_norm, skips)

    def step(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return plain(self, *args, **kwargs)  # The caller's torch.compile takes over.
        if executor is not None and untraceable is not None:
            executor.fall_back(untraceable)
        mark_stepped(self)
        is_eager = executor is None or is_disabled() or executor.target == "eager"
        return (plain if is_eager else compiled)(self, *args, **kwargs)

    step.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]  # GradScaler reads it.
    prevent_scheduler_wrapping(step)
    step.uncompiled = original  # type: ignore[attr-defined]
    return step


def _why_left_to_torch(step: Callable[..., Any]) -> str | None:
    for cls, reason in LEFT_TO_TORCH.items():
        if inspect.unwrap(step) is inspect.unwrap(cls.step):
            return f"{cls.__name__} is left to torch's own step, since {reason}"
    return None


class _CompiledStep:
    def __init__(self, function: Callable[..., Any], executor: Executor) -> None:
        self._executor = executor
        self._backend = RecordingBackend(executor)
        self._compiled = compile_isolated(function, self._backend)
        self._obstacles = executor.graph_breaks
        self._proven = False
        # Once tracing is given up, Dynamo would only cost time in each of the step's frames.
        self._function, self._has_given_up = function, False

    def run(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if self._has_given_up:
            return self._function(optimizer, *args, **kwargs)
        # Only running a step shows whether Dynamo can trace it, so under `strict` the first must be undoable.
        undo = checkpoint(optimizer) if self._executor.strict and not self._proven else None
        try:
            return self._run(optimizer, args, kwargs)
        except Exception:
            if undo is not None:
                undo()
            raise

    def _run(self, optimizer: torch.optim.Optimizer, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # The closure is the user's model, which is not ours to compile.
        args = [
            torch.compiler.disable(value) if callable(value) and not i else value
            for i, value in enumerate(args)
        ]
        if callable(kwargs.get("closure")):
            kwargs["closure"] = torch.compiler.disable(kwargs["closure"])
        params = params_of(optimizer)
        versions = list(map(version_of, params))
        before = failure_counts()
        with raising_errors(self._executor.strict), user_lines() as places:
            loss = self._compiled(optimizer, *args, **kwargs)

        written = self._backend.publish()
        new = (text.strip().partition("\n")[0] for text in failure_counts() - before)
        self._obstacles.update(dict.fromkeys(t for t in new if not any(known in t for known in _HARMLESS)))
        if any(
            (version_of(param) != version or (self._obstacles and param.grad is not None))
            and param.numel()
            and local(param).data_ptr() not in written
            for param, version in zip(params, versions, strict=True)
        ):
            why = next(iter(self._obstacles), "it is excluded from tracing")
            code = inspect.unwrap(self._function).__code__
            place = places[0] if places else f"{code.co_filename}, line {code.co_firstlineno}"
            self._executor.fall_back(
                f"Dynamo does not compile {type(optimizer).__name__}.step: {why} ({place}). Rid that code of "
                "`.item()`, branches on tensors and Python values that never repeat, or write it as a Rule"
            )
            self._has_given_up = not written
        self._proven |= bool(written)
        return loss
