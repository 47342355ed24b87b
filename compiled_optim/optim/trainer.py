"""`use_in_trainer`."""

import inspect
from typing import Any, TypeVar

import torch

from compiled_optim.amp.scaler import AmpScaler, GradScaler
from compiled_optim.frontends.deepspeed.trainer import allow_custom_optimizer, use_in_each_engine
from compiled_optim.frontends.trainer_step import require_plain_loop, train_in_graph_mode
from compiled_optim.optim import classes
from compiled_optim.optim.ademamix import AdEMAMix
from compiled_optim.optim.fused_adam import FusedAdam
from compiled_optim.optim.layerwise import Lamb
from compiled_optim.optim.muon import Muon
from compiled_optim.optim.muon_groups import muon_groups
from compiled_optim.optim.prodigy import Prodigy
from compiled_optim.optim.schedule_free import AdamWScheduleFree
from compiled_optim.rules.rule import Group
from compiled_optim.targets.registry import check_choice

TrainerT = TypeVar("TrainerT")
_STEP_SETTINGS = "target", "strict", "compiler_config"
_ADAM_FAMILY = (
    torch.optim.Adam,
    torch.optim.Adamax,
    torch.optim.NAdam,
    torch.optim.RAdam,
    AdEMAMix,
    AdamWScheduleFree,
    FusedAdam,
    Lamb,
    Prodigy,
)


def use_in_trainer(
    trainer: TrainerT,
    cls: type[torch.optim.Optimizer] | None = None,
    *,
    graph_mode: bool = False,
    **options: Any,
) -> TrainerT:
    """Make a Hugging Face or TRL trainer build a compiled optimizer of ours, and return the trainer.

    Each time it builds one, the learning rate, betas, eps and weight decay are read from its arguments. So
    this works with `model_init`. The trainer still clips by its own `max_grad_norm`.

    Args:
        cls: one of our classes. By default, ours of the same name as the one that `optim` selects.
        graph_mode: run each training step as `compile_train_step` does, also with a given optimizer.
        options: more keywords for the class, such as `state_dtype="int8"`. In graph mode, `target`, `strict`
            and `compiler_config` go to `compile_step`. For Muon, it also takes those of `muon_groups`.

    Example:
        >>> co.use_in_trainer(trainer, master_weights="remainder").train()
    """
    untyped: Any = trainer
    if not hasattr(untyped, "get_optimizer_cls_and_kwargs"):
        raise TypeError(f"Expected a transformers.Trainer, but got {type(trainer).__name__}")
    if graph_mode not in (False, True):
        raise ValueError(f"graph_mode must be False or True, but is {graph_mode!r}")
    settings = {name: options.pop(name) for name in _STEP_SETTINGS if name in options}
    if settings and not graph_mode:
        raise ValueError(f"Only graph_mode=True takes {' and '.join(settings)}")
    if graph_mode:
        check_choice(settings.get("target", "auto"), settings.get("compiler_config"))
        require_plain_loop(untyped)
    has_one = untyped.optimizer is not None or getattr(untyped, "optimizer_cls_and_kwargs", None) is not None
    if not has_one:
        _install_optimizer_choice(untyped, cls, options)
    elif cls or options or not graph_mode:
        raise ValueError("This trainer already has an optimizer, or a class for one")
    if graph_mode:
        _swap_scaler(untyped.accelerator)
        train_in_graph_mode(untyped, settings)
    return trainer


def _swap_scaler(accelerator: Any) -> None:
    """Replace an fp16 run's scaler by ours, which can be part of a graph."""
    if (
        (theirs := accelerator.scaler) is not None
        and theirs.is_enabled()
        and not isinstance(theirs, AmpScaler)
    ):
        accelerator.scaler = GradScaler()
        accelerator.scaler.load_state_dict(theirs.state_dict())


def _install_optimizer_choice(trainer: Any, cls: Any, options: dict[str, Any]) -> None:
    has_deepspeed = getattr(trainer, "is_deepspeed_enabled", False)

    def choose(arguments: Any, model: Any = None) -> tuple[Any, dict[str, Any]]:
        if has_deepspeed:  # Each time, since a search for hyperparameters reads the config anew.
            allow_custom_optimizer(trainer)
        theirs, settings = type(trainer).get_optimizer_cls_and_kwargs(arguments, model)
        ours = cls or (
            theirs.__module__.startswith("torch.optim") and getattr(classes, theirs.__name__, None)
        )
        ours = ours or (theirs.__name__ == "AdamWScheduleFree" and AdamWScheduleFree)
        if not ours:
            raise ValueError(f"optim selects {theirs.__name__}, which we have no class for. Pass one as cls")
        keywords = {**_settings_for(ours, theirs, settings, arguments), "fused": True, **options}
        if issubclass(ours, Muon):  # The trainer takes "params" in place of its groups.
            sorting = {name: keywords.pop(name) for name in ("adamw", "exclude", "split") if name in keywords}
            keywords["params"] = _groups_for_muon(
                trainer, trainer.model if model is None else model, **sorting
            )
        return ours, keywords

    choose(trainer.args, trainer.model)
    if "weight_decay" in options:  # The trainer's groups would override the class's default.
        trainer.args.weight_decay = options.pop("weight_decay")
    trainer.get_optimizer_cls_and_kwargs = choose
    if has_deepspeed and options.get("fused", True):
        use_in_each_engine(trainer)


def _groups_for_muon(trainer: Any, model: Any, adamw: Group | None = None, **sorting: Any) -> list[Group]:
    """`muon_groups`, each cut in two by whether the trainer decays a weight."""
    arguments, names = trainer.args, set(trainer.get_decay_parameter_names(model))
    decaying = {param for name, param in model.named_parameters() if name in names}
    adam = {"betas": (arguments.adam_beta1, arguments.adam_beta2), "eps": arguments.adam_epsilon}
    groups = []
    for group in muon_groups(model, adamw={**adam, **(adamw or {})}, **sorting):
        for decays, rate in ((True, group.get("weight_decay", arguments.weight_decay)), (False, 0.0)):
            if params := [param for param in group["params"] if (param in decaying) == decays]:
                groups.append({**group, "params": params, "weight_decay": rate})
    return groups


def _settings_for(ours: Any, theirs: Any, settings: dict[str, Any], arguments: Any) -> dict[str, Any]:
    """The settings that also apply to our class, out of those that the trainer would give to `theirs`."""
    taken = inspect.signature(ours).parameters
    namesakes = [cls for cls in (AdEMAMix, AdamWScheduleFree) if cls.__name__ == theirs.__name__]
    if issubclass(ours, (theirs, *namesakes)):
        return {name: value for name, value in settings.items() if name in taken}
    if issubclass(ours, torch.optim.Adafactor) and theirs.__name__ == "Adafactor":
        raise ValueError(
            "optim selects transformers' Adafactor, whose steps do not grow with the weights. Ours, like "
            "torch's, do, so the learning rate would mean something else. Leave optim at its default"
        )
    found = {"lr": settings.get("lr", arguments.learning_rate)}
    # Another optimizer's betas and eps do not mean what Adam's arguments say.
    if issubclass(ours, _ADAM_FAMILY):
        slower = taken["betas"].default[2:] if "betas" in taken else ()
        found |= {
            "betas": (arguments.adam_beta1, arguments.adam_beta2, *slower),
            "eps": arguments.adam_epsilon,
        }
    passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
    return {name: value for name, value in found.items() if name in taken or passes_on}
