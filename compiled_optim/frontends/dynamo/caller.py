"""Decides who runs our step under a caller's `torch.compile`: our kernels, or the caller's backend."""

from typing import Any

from compiled_optim.step.execute import Executor
from compiled_optim.step.stepper import Stepper
from compiled_optim.targets.caller import CallerTarget

# Backends that can run our custom op. Any other gets plain ATen ops: it may support nothing else, or exist to
# see them.
_CALL_OUR_KERNELS = ("inductor", "compiled_optim", "eager", "aot_eager", "aot_eager_decomp_partition")
Backend = tuple[str | None, dict[str, Any]]


def executor_for(stepper: Stepper, backend: Backend, can_resume: bool = True) -> Executor:
    """The executor for a step under this backend. With `can_resume`, that backend is also its fallback."""
    (name, options), chosen = backend, stepper.chosen
    target, strict, config = "auto", False, None
    if chosen is not None and chosen.target != "eager":
        target, strict, config = chosen.target, chosen.strict, chosen.compiler_config
    if name == "compiled_optim":
        target, strict = options.get("target", target), options.get("strict", strict)
        config = options.get("compiler_config", config)
    elif name not in _CALL_OUR_KERNELS:
        target = CallerTarget.name
    threads = None if chosen is None else chosen.threads
    key = target, strict, id(config), can_resume, threads
    if key not in stepper.executors:
        stepper.executors[key] = Executor(
            target, strict, config, CallerTarget() if can_resume else None, threads
        )
    return stepper.executors[key]
