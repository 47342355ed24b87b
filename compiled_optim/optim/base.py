"""What all our classes share, and the base for an optimizer that is nothing but a rule."""

from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT, StateDict

from compiled_optim.frontends import method
from compiled_optim.frontends.compile_step import reduce_compiled
from compiled_optim.rules.rule import Rule
from compiled_optim.state.checkpoint import load_checked
from compiled_optim.state.saving import unscale_checkpoint
from compiled_optim.state.spec import OptimizerSpec
from compiled_optim.step.stepper import stepper_of
from compiled_optim.storage.options import DEFAULTS, check_options

# What our classes add to torch's keywords, with the defaults.
OWN_KEYWORDS = {"capturable": False, "fused": None, **DEFAULTS}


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

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            check_options({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def state_dict(self) -> StateDict:
        with self.register_state_dict_post_hook(unscale_checkpoint, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        load_checked(self, state_dict, super().load_state_dict)

    def refresh_masters(self) -> None:
        """Call this after writing weights through `.data`. Only the `ascend` target needs it."""
        stepper_of(self).master_watch.forget()


def chosen(options: dict[str, Any]) -> dict[str, Any]:
    """Our own options, less those left at their defaults, so that checkpoints are otherwise torch's."""
    return {name: value for name, value in options.items() if value is not OWN_KEYWORDS[name]}


class RuleOptimizer(WithOurStep):
    """Subclass it, set `rule`, and pass the rule's hyperparameters as `defaults`."""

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
        state_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = False,
    ) -> None:
        rule = getattr(self, "rule", None)
        if not (isinstance(rule, type) and issubclass(rule, Rule) and hasattr(rule, "update")):
            raise TypeError(f"{type(self).__name__}.rule must be a subclass of Rule that defines update")
        storage = dict(zip(DEFAULTS, (master_weights, state_dtype, stochastic_rounding), strict=True))
        super().__init__(
            params,
            {
                "maximize": maximize,
                "capturable": capturable,
                **chosen({"fused": fused, **storage}),
                **defaults,
            },
        )
        try:
            rule.for_group(self.defaults).scalars(self.defaults)
        except KeyError as error:
            raise TypeError(f"{rule.__name__} needs {error}, which is not among the defaults") from None

    def _optimizer_spec(self) -> OptimizerSpec:
        return OptimizerSpec(self.rule, guards_fp16=True)
