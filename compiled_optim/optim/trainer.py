"""`use_in_trainer`."""

import inspect
from typing import Any, TypeVar

import torch

from compiled_optim.optim import classes

TrainerT = TypeVar("TrainerT")


def use_in_trainer(
    trainer: TrainerT, cls: type[torch.optim.Optimizer] | None = None, **options: Any
) -> TrainerT:
    """Make a Hugging Face or TRL trainer build a compiled optimizer of ours, and return the trainer.

    Each time it builds one, the learning rate, betas, eps and weight decay are read from its arguments. So
    this works with `model_init`. The trainer still clips by its own `max_grad_norm`.

    Args:
        cls: one of our classes. By default, ours of the same name as the one that `optim` selects.
        options: more keywords for the class, such as `state_dtype="int8"`.

    Example:
        >>> co.use_in_trainer(trainer, master_weights="remainder").train()
    """
    own: Any = trainer
    if not hasattr(own, "get_optimizer_cls_and_kwargs"):
        raise TypeError(f"Expected a transformers.Trainer, but got {type(trainer).__name__}")
    if own.optimizer is not None or getattr(own, "optimizer_cls_and_kwargs", None) is not None:
        raise ValueError("This trainer already has an optimizer, or a class for one")

    def choose(arguments: Any, model: Any = None) -> tuple[Any, dict[str, Any]]:
        theirs, settings = type(own).get_optimizer_cls_and_kwargs(arguments, model)
        ours = cls or (
            theirs.__module__.startswith("torch.optim") and getattr(classes, theirs.__name__, None)
        )
        if not ours:
            raise ValueError(f"optim selects {theirs.__name__}, which we have no class for. Pass one as cls")
        taken = inspect.signature(ours).parameters
        # Another optimizer's betas and eps do not mean what Adam's arguments say.
        shared = (
            settings.keys() if issubclass(ours, theirs) or ours.__name__ in ("Lamb", "FusedAdam") else {"lr"}
        )
        return ours, {**{name: settings[name] for name in shared if name in taken}, "fused": True, **options}

    choose(own.args, own.model)
    own.get_optimizer_cls_and_kwargs = choose
    return trainer
