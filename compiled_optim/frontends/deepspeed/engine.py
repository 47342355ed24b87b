"""`use_in_deepspeed`."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from compiled_optim._torch.optimizer import has_hooks
from compiled_optim.frontends import owners
from compiled_optim.frontends.compile_step import compile_step, executor_of, settings_of
from compiled_optim.frontends.deepspeed import probe, zero2, zero3
from compiled_optim.frontends.method import has_our_step, is_ours
from compiled_optim.state.stock import stock_class
from compiled_optim.step.stepper import stepper_of
from compiled_optim.targets.cpu.threads import thread_count

EngineT = TypeVar("EngineT")
# From a ZeRO optimizer to the attributes that stand in for some of its methods and buffers during a step.
Replacements = Callable[[Any], dict[str, Any]]
# By the class of ZeRO optimizer: its replacements, and the fingerprint of each method that they rely on.
_STAGES: dict[str, tuple[Replacements, dict[str, int]]] = {
    "DeepSpeedZeroOptimizer": (zero2.replacements, zero2.RELIED_ON),
    "DeepSpeedZeroOptimizer_Stage3": (zero3.replacements, zero3.RELIED_ON),
}


def use_in_deepspeed(engine: EngineT, threads: int | str | None = None) -> EngineT:
    """Compile the step of a DeepSpeed engine's optimizer, and return the engine.

    Under ZeRO-Offload, the kernel also unscales and clips the gradients and writes the 16-bit weights, in
    place of the engine's passes for those. Where it cannot, a `FallbackWarning` says why, and they remain.

    Args:
        engine: what `deepspeed.initialize` or Accelerate's `prepare` has returned for the model.
        threads: as in `compile_step`. Unless one was set before, it is this rank's share of the cores.

    Example:
        >>> engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        >>> co.use_in_deepspeed(engine)
    """
    if not owners.is_a(engine, "DeepSpeedEngine"):
        raise TypeError(f"Expected the engine from deepspeed.initialize, but got {type(engine).__name__}")
    zero = engine.optimizer  # type: ignore[attr-defined]
    optimizer = zero.optimizer if owners.is_a(zero, "DeepSpeedOptimizer") else zero
    if not (is_ours(getattr(type(optimizer), "step", None)) or stock_class(optimizer)):
        raise TypeError(
            f"The engine steps {type(optimizer).__name__}. Pass one of our optimizers or torch's to "
            'deepspeed.initialize, leave "optimizer" out of the config, and set '
            '"zero_force_ds_cpu_optimizer": false'
        )
    if getattr(zero, "swap_optimizer", False) and any(g.get("state_dtype") for g in optimizer.param_groups):
        raise ValueError(
            'DeepSpeed swaps state to NVMe as fp32, so state_dtype needs the offload device "cpu"'
        )
    settings = settings_of(optimizer)
    threads = settings.get("threads", "auto") if threads is None else threads
    compile_step(optimizer, **{**settings, "threads": threads})
    if getattr(zero, "cpu_offload", False) or getattr(zero, "offload_optimizer", False):
        _wrap_step(zero, optimizer)
    return engine


def _wrap_step(zero: Any, optimizer: Any) -> None:
    """Wrap the engine's step, so that it runs with a few attributes replaced."""
    original = getattr(zero.step, "unfolded", zero.step)
    replacements, relied_on = _STAGES.get(type(zero).__name__, (None, {}))

    def why_plain() -> str | None:
        if not has_our_step(optimizer) or has_hooks(optimizer):
            return "a hook or a wrapper of the optimizer's step may read the gradients or write the weights"
        return probe.why_unknown(zero, relied_on, original) or probe.why_unusual(zero)

    def folds() -> bool:
        if (reason := why_plain()) is not None:
            executor_of(optimizer).note(f"leaving DeepSpeed its multiply and its cast: {reason}")  # type: ignore[union-attr]
        return reason is None

    @functools.wraps(type(zero).step)
    def step(_: Any, *args: Any, **kwargs: Any) -> Any:
        replaced = replacements(zero) if folds() and replacements else {}
        with _torch_threads(stepper_of(optimizer).executor(optimizer).threads), _replacing(zero, replaced):
            return original(*args, **kwargs)

    folds()
    step.unfolded = original  # type: ignore[attr-defined]
    zero.step = types.MethodType(step, zero)


@contextlib.contextmanager
def _replacing(owner: Any, attributes: dict[str, Any]) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    try:
        vars(owner).update(attributes)
        yield
    finally:
        for name in attributes.keys() - before.keys():
            vars(owner).pop(name, None)
        vars(owner).update(before)


@contextlib.contextmanager
def _torch_threads(chosen: int | None) -> Iterator[None]:
    """A context with our thread count in torch too, for the engine's remaining passes over the gradients."""
    before, wanted = torch.get_num_threads(), thread_count(chosen)
    try:
        if wanted != before:
            torch.set_num_threads(wanted)
        yield
    finally:
        if wanted != before:
            torch.set_num_threads(before)
