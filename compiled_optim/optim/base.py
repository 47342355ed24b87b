"""What all our classes share, and the base for an optimizer that is nothing but a rule."""

import contextlib
import inspect
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT, StateDict

from compiled_optim.frontends import method
from compiled_optim.frontends.compile_step import reduce_compiled
from compiled_optim.frontends.deepspeed.swap import refuse_swap
from compiled_optim.optim.ema import averaged_weights
from compiled_optim.optim.foreign_groups import (
    absent_norm_options,
    from_timm,
    refuse_norm_options,
    refuse_unread,
)
from compiled_optim.optim.megatron import refuse_lossy_offload
from compiled_optim.rules.rule import Rule
from compiled_optim.state.casts import note_loaded
from compiled_optim.state.checkpoint import load_checked
from compiled_optim.state.groups import first_param
from compiled_optim.state.named_group import NamedGroup
from compiled_optim.state.refresh import refresh_master
from compiled_optim.state.saving import unscale_checkpoint
from compiled_optim.state.spec import OptimizerSpec, spec_of
from compiled_optim.step.scaling import checked_max_norm, checked_skip
from compiled_optim.step.stepper import (
    NO_NORM_OPTIONS,
    STEPPER,
    Stepper,
    constructor_norm_options,
    stepper_of,
)
from compiled_optim.storage.options import CAUTIONS, DEFAULTS, check_options

# What our classes add to torch's keywords, with the defaults.
EXTRA_KEYWORDS = {"capturable": False, "fused": None, **dict.fromkeys(CAUTIONS, False), **DEFAULTS}
# The key of `max_grad_norm` and `skip_nonfinite` in a pickle.
_PICKLED_NORM_OPTIONS = "_compiled_optim_guards"
_PICKLED_GROUP = "_compiled_optim_norm_group"


class _Absent:
    """An attribute that cannot be set."""

    def __get__(self, instance: object, owner: type) -> Any:
        raise AttributeError

    def __set__(self, instance: object, value: Any) -> None:
        pass


class WithOurStep(torch.optim.Optimizer):
    step = method.step
    __reduce_ex__ = reduce_compiled
    # torch sets this for fused=True. With it, Lightning refuses to clip, Accelerate misses skipped
    # steps, and torch_npu's scaler hands the step gradients that are still scaled.
    _step_supports_amp_scaling = _Absent()
    # Whether a `max_grad_norm` in a checkpoint's groups is applied. torch's classes save that key but ignore
    # it.
    _clips_as_saved = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            check_options({**self.defaults, **param_group})
            refuse_lossy_offload({**self.defaults, **param_group})
            refuse_unread(self, param_group, self._unread_options())
            if hasattr(self, STEPPER):  # The constructor's groups come before its norm options.
                stepper = stepper_of(self)
                ranks = param_group.get("norm_group") and stepper.norm_group and stepper.norm_group.resolve()
                refuse_norm_options(
                    self, param_group, (stepper.max_grad_norm, stepper.skip_nonfinite, ranks or None)
                )
                self._check_decay({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def _check_decay(self, group: dict[str, Any]) -> None:
        """Raise now, and not in the first step, if the group asks for cautious decay with L2 decay."""
        if group.get("cautious_weight_decay"):
            spec = spec_of(self)
            spec.rule_type.for_group(spec.options(group))

    def state_dict(self) -> StateDict:
        with self.register_state_dict_post_hook(unscale_checkpoint, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        def translate(_: Any, checkpoint: StateDict) -> StateDict | None:
            if "param_groups" not in checkpoint:
                return None
            groups = from_timm(self, checkpoint["param_groups"], self._unread_options())
            return {**checkpoint, "param_groups": groups}

        with self.register_load_state_dict_pre_hook(translate):
            load_checked(self, state_dict, super().load_state_dict)
        stepper = stepper_of(self)
        stepper.early_averages.marks.clear()
        self._load_timm_clipping()

    def _load_timm_clipping(self) -> None:
        """Apply the `max_grad_norm` that timm's Lamb saves in its groups, unless this optimizer has one."""
        stepper, limit = stepper_of(self), self.param_groups[0].get("max_grad_norm")
        is_unset = stepper.max_grad_norm is None and stepper.settings.get("max_grad_norm") is None
        if not limit or not is_unset or "max_grad_norm" in self.defaults:
            return
        if self._clips_as_saved:
            stepper.max_grad_norm = checked_max_norm(limit)
            stepper.constructor_norm_options = stepper.max_grad_norm, stepper.constructor_norm_options[1]
            stepper.make_buffers(self)
        else:
            ignored = f"{type(self).__name__} ignores max_grad_norm in a checkpoint's groups"
            warnings.warn(f"{ignored}. To clip, give it to the constructor.", stacklevel=3)

    def _unread_options(self) -> tuple[str, ...]:
        """The keywords, ours or torch's, that this optimizer would ignore in a group."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        norm_options = constructor_norm_options(self)
        state = super().__getstate__()
        if (group := stepper_of(self).norm_group) is not None:
            state = {**state, _PICKLED_GROUP: group}
        if norm_options == NO_NORM_OPTIONS:
            return state
        buffers = {
            name: value for name, value in vars(self).items() if name in ("grad_norm", "skipped_steps")
        }
        return {**state, **buffers, _PICKLED_NORM_OPTIONS: norm_options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(
            {
                name: value
                for name, value in state.items()
                if name not in (_PICKLED_NORM_OPTIONS, _PICKLED_GROUP)
            }
        )
        if _PICKLED_NORM_OPTIONS in state or not hasattr(self, STEPPER):
            setattr(self, STEPPER, Stepper(state.get(_PICKLED_NORM_OPTIONS, NO_NORM_OPTIONS)))
        if _PICKLED_GROUP in state:
            stepper_of(self).norm_group = state[_PICKLED_GROUP]
        stepper_of(self).absent_norm_options = absent_norm_options(self)
        note_loaded(self)

    def _set_norm_options(self, max_grad_norm: float | None, skip_nonfinite: bool, norm_group: Any) -> None:
        norm_options = checked_max_norm(max_grad_norm), checked_skip(skip_nonfinite)
        for group in self.param_groups:
            refuse_norm_options(self, group, (*norm_options, norm_group))
            self._check_decay(group)
            if "norm_group" in group:  # ZeroRedundancyOptimizer lists its keywords here, and saves them.
                group["norm_group"] = None
        setattr(self, STEPPER, stepper := Stepper(norm_options))
        stepper.norm_group = None if norm_group is None else NamedGroup(norm_group)
        stepper.absent_norm_options = absent_norm_options(self)
        stepper.make_buffers(self)
        refuse_swap()

    def ema_weights(self) -> contextlib.AbstractContextManager[None]:
        """Give the weights their moving averages inside the context, and restore them after it.

        Example:
            >>> with optimizer.ema_weights():
            ...     evaluate(model)
        """
        return averaged_weights(self)

    def refresh_masters(self) -> None:
        """Bring the masters up to date with weights that have been written since the last step.

        A step does that itself. Call this only to read the masters, or save them, before the next step.
        """
        if stepper_of(self).has_ema_weights:
            raise RuntimeError("Masters cannot be refreshed inside ema_weights()")
        for param, state in self.state.items():
            if isinstance(param, torch.Tensor):
                refresh_master(param, state)


def non_default(options: dict[str, Any]) -> dict[str, Any]:
    """Our options that are not at their defaults.

    Groups hold only those, so checkpoints stay like torch's.
    """
    return {name: value for name, value in options.items() if value is not EXTRA_KEYWORDS[name]}


class RuleOptimizer(WithOurStep):
    """An optimizer that is a `Rule`: subclass it, set `rule`, and pass the hyperparameters as `defaults`.

    Args:
        fused: run the step compiled.
        capturable: keep step counts on the device, so that a step never reads a value back.
        master_weights: for 16-bit weights, True for an fp32 copy, or "remainder" for only the missing bits.
        state_dtype: "float32", "bfloat16", "float16", "int8" or "float8_e4m3fn", or that dtype.
        stochastic_rounding: round 16-bit weights and state up or down, so that small updates add up.
        ema_decay: keep a moving average of the weights in `state["ema"]`. See `ema_weights`.
        track_norms: keep each tensor's "update_norm" and "weight_norm" of the last step in its state.
        cautious: drop the elements of an update that go against the gradient, where the rule can.
        cautious_weight_decay: decay only the elements that the update does not move away from zero.
        max_grad_norm: clip all gradients together to this norm, which `grad_norm` then holds.
        skip_nonfinite: skip a step whose gradients have a NaN or an inf, and count it in `skipped_steps`.
        norm_group: the process group whose ranks hold the rest of the model. The norm and the skip span it.

    Example:
        >>> class SignRule(co.Rule):
        ...     def update(self, param, grad, *, lr):
        ...         return (param - lr * grad.sign(),)
        >>> class SignDescent(co.RuleOptimizer):
        ...     rule = SignRule
        >>> optimizer = SignDescent(model.parameters(), {"lr": 1e-3}, fused=True)
    """

    rule: ClassVar[type[Rule]]

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        *,
        maximize: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        master_weights: bool | str | torch.dtype | None = None,
        state_dtype: torch.dtype | str | None = None,
        stochastic_rounding: bool = False,
        ema_decay: float | None = None,
        track_norms: bool = False,
        cautious: bool = False,
        cautious_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        norm_group: Any = None,
    ) -> None:
        rule = getattr(self, "rule", None)
        if not (isinstance(rule, type) and issubclass(rule, Rule) and hasattr(rule, "update")):
            raise TypeError(f"{type(self).__name__}.rule must be a subclass of Rule that defines update")
        cautions = dict(zip(CAUTIONS, (cautious, cautious_weight_decay), strict=True))
        for name in filter(cautions.get, cautions_lacking(rule)):
            raise TypeError(f"{type(self).__name__} has no {name} form")
        precision = master_weights, state_dtype, stochastic_rounding, ema_decay, track_norms
        storage = {**dict(zip(DEFAULTS, precision, strict=True)), **cautions}
        # Not `super()`: a class of torch's may come next, and takes other arguments.
        torch.optim.Optimizer.__init__(
            self,
            params,
            {
                "maximize": maximize,
                "capturable": capturable,
                **non_default({"fused": fused, **storage}),
                **defaults,
            },
        )
        self._set_norm_options(max_grad_norm, skip_nonfinite, norm_group)
        first = first_param(self)
        try:
            rule.for_group({**self.defaults, **rule.param_choices(first)}).scalars(self.defaults)
        except KeyError as error:
            raise TypeError(f"{rule.__name__} needs {error}, which is not among the defaults") from None

    def _unread_options(self) -> tuple[str, ...]:
        return (*cautions_lacking(self.rule), "differentiable")

    def _optimizer_spec(self) -> OptimizerSpec:
        return OptimizerSpec(self.rule, widens_fp16=True)


def cautions_lacking(rule: type[Rule]) -> tuple[str, ...]:
    return tuple([name for name in CAUTIONS if name not in rule._choices])


def keyword_help(names: Sequence[str]) -> str:
    """The lines of `RuleOptimizer`'s docstring that describe these keywords."""
    lines = (inspect.getdoc(RuleOptimizer) or "").splitlines()
    return "\n".join(line for line in lines if line.strip().partition(":")[0] in names)


def require_not_negative(**values: Any) -> None:
    for name, value in values.items():
        if not value >= 0:
            raise ValueError(f"Invalid {'learning rate' if name == 'lr' else f'{name} value'}: {value}")


def require_betas(betas: Sequence[Any], count: int, allows_one: bool = False) -> None:
    if len(betas) != count:
        raise ValueError(f"betas must have {count} values, but has {len(betas)}")
    for index, beta in enumerate(betas):
        if not (0 <= beta < 1 or (allows_one and beta == 1)):
            raise ValueError(f"Invalid beta parameter at index {index}: {beta}")
