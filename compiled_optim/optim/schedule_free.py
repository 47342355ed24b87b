"""Schedule-free AdamW, with the arguments, the modes and the checkpoints of the `schedulefree` package."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from compiled_optim.frontends import wrappers
from compiled_optim.optim.base import RuleOptimizer, require_betas, require_not_negative
from compiled_optim.optim.rewriting import owner_among_ranks, require_model_weights, rewriting
from compiled_optim.optim.schedule_free_spec import ScheduleFreeSpec
from compiled_optim.rules.schedule_free import AdamWScheduleFreeRule
from compiled_optim.state.empty_master import holds_master
from compiled_optim.state.groups import params_in
from compiled_optim.state.refresh import read_weight, round_trip, write_weight
from compiled_optim.state.shards import local
from compiled_optim.state.signals import uninterrupted
from compiled_optim.state.spec import OptimizerSpec
from compiled_optim.step.stepper import stepper_of


class AdamWScheduleFree(RuleOptimizer):
    """AdamW that averages its weights in place of a schedule (Defazio et al., 2024).

    Call `train()` before the first step, and `eval()` before evaluating or exporting the model. It takes
    `RuleOptimizer`'s keywords.

    Args:
        warmup_steps: the number of steps over which the learning rate rises from 0.
        r, weight_lr_power: a step's weight in the average is `step**r * lr**weight_lr_power`, with the
            largest `lr` so far.

    Example:
        >>> optimizer = co.AdamWScheduleFree(model.parameters(), warmup_steps=100, fused=True)
        >>> optimizer.train()
        >>> optimizer.step()
        >>> optimizer.eval()
    """

    rule = AdamWScheduleFreeRule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        **options: Any,
    ) -> None:
        rates = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "warmup_steps": warmup_steps}
        rates["weight_lr_power"] = weight_lr_power
        require_not_negative(**rates)
        require_betas(betas, 2)
        progress = {"k": 0, "weight_sum": 0.0, "lr_max": -1.0, "scheduled_lr": 0.0, "train_mode": False}
        # Only the package reads `foreach`, when it loads our checkpoint.
        super().__init__(params, {**rates, "betas": betas, "r": r, "foreach": foreach, **progress}, **options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """The new group joins in the present mode."""
        if isinstance(param_group, dict) and not param_group.get("betas", self.defaults["betas"])[0] > 0:
            raise ValueError("betas[0] must be above 0, or the weights would hold no trace of their average")
        super().add_param_group(param_group)
        self.param_groups[-1]["train_mode"] = self.param_groups[0]["train_mode"]
        self._optimizer_spec().load_counts(self.param_groups[-1], [])

    def load_state_dict(self, state_dict: StateDict) -> None:
        """The optimizer takes the checkpoint's mode, which the weights that were saved with it are in."""
        with self.register_load_state_dict_pre_hook(_refuse_other_optimizers):
            super().load_state_dict(state_dict)

    def train(self) -> None:
        """Give the weights back the values at which they train."""
        self._enter_mode(True)

    def eval(self) -> None:
        """Give the weights their averages. Until `train()`, a copy of their present values is kept."""
        self._enter_mode(False)

    def _optimizer_spec(self) -> OptimizerSpec:
        return ScheduleFreeSpec(self.rule, widens_fp16=True)

    def _enter_mode(self, trains: bool) -> None:
        if any(group["train_mode"] != trains for group in self.param_groups):
            _switch(self, trains)


@torch.compiler.disable
@torch.no_grad()
def _switch(optimizer: Any, trains: bool) -> None:
    call, stepper = "train" if trains else "eval", stepper_of(optimizer)
    if stepper.has_ema_weights:
        raise RuntimeError(f"{call}() cannot change the mode inside ema_weights(). Call it before")
    groups = [group for group in optimizer.param_groups if group["train_mode"] != trains]
    params, owner = params_in(groups), owner_among_ranks(optimizer)
    require_model_weights(f"{type(optimizer).__name__}.{call}", params, owner)
    # Until a step has moved them, the weights are their own average.
    moved = [group for group in groups if optimizer.state and group["lr_max"] > 0]
    betas = {p: float(g["betas"][0]) for g in moved for p in g["params"] if "z" in optimizer.state.get(p, ())}
    if not all(betas.values()):
        raise RuntimeError(f"{call}() needs betas[0] to be above 0")
    convert, revert = (_to_training, _to_average) if trains else (_to_average, _to_training)

    def swap() -> None:
        done = []
        try:
            for param, beta1 in betas.items():
                convert(param, optimizer.state[param], beta1, stepper.training_weights)
                done.append(param)
        except Exception:  # Such as a lack of memory.
            for param in done:
                revert(param, optimizer.state[param], betas[param], stepper.training_weights)
            raise
        # ZeroRedundancyOptimizer copies its groups' options into ours before each step.
        for group in (*groups, *(owner.param_groups if wrappers.is_zero_redundancy(owner) else ())):
            group["train_mode"] = trains

    with rewriting(params, owner):
        uninterrupted(swap)


def _lerp_to_z(weight: Tensor, state: dict[str, Any], share: float) -> Tensor:
    return weight.lerp(local(state["z"]).to(weight), share)


def _to_average(param: Tensor, state: dict[str, Any], beta1: float, saved: dict[int, Tensor]) -> None:
    y = read_weight(param, state)
    copy = y if holds_master(state, param) else y.to(param.dtype)
    write_weight(param, state, _lerp_to_z(y, state, 1 - 1 / beta1))
    saved[id(param)] = copy


def _to_training(param: Tensor, state: dict[str, Any], beta1: float, saved: dict[int, Tensor]) -> None:
    """Restore `y`.

    Computing it from `x` rounds, so the saved copy is used wherever it still gives that `x`.
    """
    x = read_weight(param, state)
    y = _lerp_to_z(x, state, 1 - beta1)
    if (copy := saved.get(id(param))) is not None and copy.shape == x.shape:
        copy = copy.to(x)
        y = torch.where(round_trip(param, state, _lerp_to_z(copy, state, 1 - 1 / beta1)) == x, copy, y)
    write_weight(param, state, y)
    saved.pop(id(param), None)


def _refuse_other_optimizers(optimizer: Any, checkpoint: StateDict) -> None:
    """Refuse checkpoints of the package's other classes, where the same keys have other meanings."""
    refusal = f"The checkpoint does not fit {type(optimizer).__name__}"
    for group in checkpoint.get("param_groups", ()):
        if "decay_at_z" in group:
            raise ValueError(f"{refusal}: it is AdamWScheduleFreeReference's")
        for key in ("train_mode", "warmup_steps", "betas", *ScheduleFreeSpec.group_counts):
            # This rate is only for logging, and not every release of `schedulefree` saves it.
            if key not in group and key != "scheduled_lr":
                raise ValueError(f"{refusal}: its groups have no {key!r}")
