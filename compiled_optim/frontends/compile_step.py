"""`compile_step` and `explain`."""

import functools
import inspect
import types
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from compiled_optim._torch.optimizer import state_initialiser
from compiled_optim.frontends import method, wrappers
from compiled_optim.frontends.deepspeed.swap import refuse_swap
from compiled_optim.frontends.dynamo import foreign, traced
from compiled_optim.state.casts import note_loaded
from compiled_optim.state.checkpoint import load_checked
from compiled_optim.state.named_group import NamedGroup
from compiled_optim.state.stock import stock_class
from compiled_optim.step.execute import Executor
from compiled_optim.step.report import Report
from compiled_optim.step.scaling import checked_max_norm, checked_skip, norm_buffer, skip_counter
from compiled_optim.step.stepper import STEPPER, Stepper, constructor_norm_options, stepper_of
from compiled_optim.storage.options import CAUTIONS, DEFAULTS
from compiled_optim.targets.base import is_disabled
from compiled_optim.targets.cpu.threads import checked_threads

OptimizerT = TypeVar("OptimizerT", bound=torch.optim.Optimizer)


def compile_step(
    optimizer: OptimizerT,
    target: str = "auto",
    max_grad_norm: float | None = None,
    strict: bool = False,
    *,
    compiler_config: Any = None,
    skip_nonfinite: bool | None = None,
    norm_group: Any = None,
    threads: int | str | None = None,
) -> OptimizerT:
    """Make `optimizer.step` run compiled, in place, and return the optimizer.

    Args:
        target: "auto" picks by device. "cpu", "triton", "inductor", "ascend" and "eager" are used as asked.
        max_grad_norm: clip the gradients' global L2 norm in the step, and keep it in `optimizer.grad_norm`.
            `math.inf` only keeps it. 0 is off, and None leaves it as it is.
        strict: raise, before anything is written, where the step would otherwise warn and run eagerly.
        compiler_config: a `torchair.CompilerConfig` for the `ascend` target.
        skip_nonfinite: take no step if a gradient has a NaN or an inf, and count that in `skipped_steps`.
            None leaves it as it is.
        norm_group: the process group whose ranks hold the rest of the model, such as other pipeline stages.
            The norm, the skip and a scaler's overflow check span it. None leaves it as it is.
        threads: how many threads the `cpu` target takes. "auto" is this rank's share of the cores, 0 is
            torch's count, and None leaves it as it is.

    Example:
        >>> optimizer = co.compile_step(torch.optim.AdamW(model.parameters()), max_grad_norm=1.0)
    """
    _require_optimizer(optimizer)
    if (inner := wrappers.stepped_by(optimizer)) is not None:
        compile_step(
            inner,
            target,
            max_grad_norm,
            strict,
            compiler_config=compiler_config,
            skip_nonfinite=skip_nonfinite,
            norm_group=norm_group,
            threads=threads,
        )
        return optimizer
    earlier = vars(optimizer)[STEPPER].settings if STEPPER in vars(optimizer) else {}
    first_norm, skips = constructor_norm_options(optimizer)
    asked_norm = earlier.get("max_grad_norm") if max_grad_norm is None else max_grad_norm
    max_grad_norm = first_norm if asked_norm is None else checked_max_norm(asked_norm)
    skips = earlier.get("skip_nonfinite", skips) if skip_nonfinite is None else checked_skip(skip_nonfinite)
    threads = earlier.get("threads") if threads is None else threads
    executor = Executor(target, strict, compiler_config, threads=checked_threads(threads))
    named = None if norm_group is None else NamedGroup(norm_group)
    _warn_of_unread_options(optimizer)
    refuse_swap()
    current = _current_step(optimizer)
    if STEPPER not in vars(optimizer):  # A proxy may show that of the optimizer inside it.
        setattr(optimizer, STEPPER, Stepper())
    stepper = stepper_of(optimizer)
    if (local := wrappers.inside_zero_redundancy(optimizer)) is not None:
        # The inner optimizer sees only this rank's parameters, so the outer one clips.
        inner_norm = None if asked_norm is None else 0
        compile_step(
            local,
            target,
            inner_norm,
            strict,
            compiler_config=compiler_config,
            norm_group=named,
            threads=threads,
        )
        executor = stepper_of(local).compiled or executor
        _set_method(optimizer, "step", foreign.make_step(current, None, max_grad_norm, skips))
    elif _follows_its_rule(optimizer, current):
        _give_our_step(optimizer, executor, max_grad_norm, skips)
    else:
        _set_method(optimizer, "step", foreign.make_step(current, executor, max_grad_norm, skips))
    if "step" in vars(optimizer):
        wrappers.notice_new_step(optimizer)
    if max_grad_norm is not None:
        norm_buffer(optimizer)
    elif stepper.settings.get("max_grad_norm"):
        vars(optimizer).pop("grad_norm", None)  # No step will update it any more.
    if skips:
        skip_counter(optimizer)
    if type(optimizer).__reduce_ex__ is object.__reduce_ex__:
        _set_method(optimizer, "__reduce_ex__", reduce_compiled)
    settings: dict[str, Any] = {
        "target": target,
        "max_grad_norm": asked_norm,
        "strict": strict,
        "skip_nonfinite": skips,
    }
    if executor.threads is not None:
        settings["threads"] = threads
    stepper.norm_group = named or stepper.norm_group
    if stepper.norm_group is not None:
        settings["norm_group"] = stepper.norm_group
    stepper.compiled, stepper.settings = executor, {**settings, "compiler_config": compiler_config}
    return optimizer


def explain(optimizer: torch.optim.Optimizer) -> Report:
    """Report how the optimizer's last step ran: which kernels, on which target, and why anything ran eagerly.

    Print the report, or read its `buckets`, `compilations` and `fallbacks`.

    Example:
        >>> optimizer.step()
        >>> print(co.explain(optimizer))
    """
    if (inner := wrappers.stepped_by(optimizer)) is not None:
        return explain(inner)
    executor = executor_of(optimizer)
    # A custom step that `compile_step` traces may call ours. The report on the custom step then covers both.
    stepper = getattr(optimizer, STEPPER, None)
    if method.is_ours(type(optimizer).step) or (stepper is not None and stepper.chosen is executor):
        stepper = stepper_of(optimizer)
        if isinstance(stepper.last, int):
            return traced.report(stepper.last)
        executor = stepper.last or stepper.executor(optimizer)
    return executor.report() if executor else Report("eager", disabled=is_disabled())


def executor_of(optimizer: torch.optim.Optimizer) -> Executor | None:
    """The executor that `compile_step` made, or None if it has not been applied."""
    _require_optimizer(optimizer)
    inner = wrappers.inside(optimizer)
    if inner is not None:
        return executor_of(inner)
    return stepper_of(optimizer).compiled if hasattr(optimizer, STEPPER) else None


def settings_of(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The arguments that `compile_step` was last given for it."""
    return stepper_of(optimizer).settings if hasattr(optimizer, STEPPER) else {}


def reduce_compiled(self: torch.optim.Optimizer, protocol: Any) -> Any:
    """A `__reduce_ex__` that compiles the copy like the original, so that it still clips and skips."""
    if not (settings := settings_of(self)):
        return object.__reduce_ex__(self, protocol)
    state = {
        k: v
        for k, v in self.__getstate__().items()
        if k not in (STEPPER, "step", "load_state_dict", "__reduce_ex__")
    }
    return restore_compiled, (type(self), state, settings)


def restore_compiled(cls: type[OptimizerT], state: dict[str, Any], settings: dict[str, Any]) -> OptimizerT:
    """Pickles refer to this function as `compiled_optim._restore_compiled`."""
    optimizer = cls.__new__(cls)
    optimizer.__setstate__(state)
    return compile_step(optimizer, **settings)


def _give_our_step(
    optimizer: torch.optim.Optimizer, executor: Executor, max_grad_norm: float | None, skips: bool
) -> None:
    stepper = stepper_of(optimizer)
    stepper.chosen, stepper.last, stepper.max_grad_norm = executor, None, max_grad_norm
    stepper.skip_nonfinite = skips
    # With compiling disabled, a stock optimizer keeps torch's step, unless it needs a feature of ours.
    needs_ours = (
        max_grad_norm is not None or skips or any(g.get("capturable") for g in optimizer.param_groups)
    )
    if not method.is_ours(type(optimizer).step) and (needs_ours or not is_disabled()):
        _set_method(optimizer, "step", method.step)
        if type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict:
            _set_method(optimizer, "load_state_dict", _load_state_dict)


def _warn_of_unread_options(optimizer: torch.optim.Optimizer) -> None:
    """Warn if a stock optimizer's groups have our options. torch keeps any key, but they have no effect."""
    if not hasattr(optimizer, "_optimizer_spec") and stock_class(optimizer):
        names = (*DEFAULTS, *CAUTIONS, "max_grad_norm", "skip_nonfinite")
        if unread := [name for name in names if any(group.get(name) for group in optimizer.param_groups)]:
            ignored = f"{type(optimizer).__name__} ignores {', '.join(unread)} in its groups"
            warnings.warn(f"{ignored}. Our own classes take them.", stacklevel=3)


def _load_state_dict(self: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
    load_checked(self, state_dict, functools.partial(torch.optim.Optimizer.load_state_dict, self))
    note_loaded(self)


def _set_method(optimizer: torch.optim.Optimizer, name: str, function: Callable[..., Any]) -> None:
    setattr(optimizer, name, types.MethodType(function, optimizer))


def _require_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"Expected a torch.optim.Optimizer, but got {type(optimizer).__name__}")


def _current_step(optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    """What `optimizer.step` does now, as a function of the optimizer, less a scheduler's wrapper or ours."""
    step: Any = optimizer.step
    if _is_from_torch_optim(step) and not inspect.ismethod(step):
        return step.__wrapped__
    if getattr(step, "__self__", None) is optimizer:
        return getattr(step, "uncompiled", step.__func__)
    return lambda _, *args, **kwargs: step(*args, **kwargs)


def _follows_its_rule(optimizer: torch.optim.Optimizer, step: Callable[..., Any]) -> bool:
    """Whether our rule may replace the step. Not if a subclass or a wrapper has changed what it does."""
    cls, actual = stock_class(optimizer), type(optimizer)
    if method.is_ours(actual.step):
        return True  # A wrapper on the instance still ends up there.
    if cls is None:
        return False
    bare, stock = (
        inspect.unwrap(each, stop=lambda f: not _is_from_torch_optim(f)) for each in (step, cls.step)
    )
    same_state = state_initialiser(actual) is state_initialiser(cls)
    return same_state and bare in (method.step, stock)


def _is_from_torch_optim(function: object) -> bool:
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.optim.")
