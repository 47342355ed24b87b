"""torch.optim's classes with our step: arguments, defaults, errors and checkpoint layout are inherited."""

import inspect
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch.optim.optimizer import StateDict

from compiled_optim.optim.base import EXTRA_KEYWORDS, WithOurStep, cautions_lacking, keyword_help, non_default
from compiled_optim.optim.foreign_groups import NORM_KEYWORDS
from compiled_optim.optim.megatron import refuse_lossy_offload
from compiled_optim.rules.rule import Group, Rule
from compiled_optim.state.init import adopt, init_or_convert_state
from compiled_optim.state.spec import OptimizerSpec, stock_spec
from compiled_optim.state.stock import RULES, stock_class
from compiled_optim.step.stepper import stepper_of
from compiled_optim.storage.options import check_options

_HELP = """{summary}

It has torch's arguments, defaults and checkpoints, and the keywords below. `fused=True` compiles the step.

Args:
{keywords}

Example:
    >>> optimizer = co.{name}(model.parameters(), lr=1e-3, fused=True)
"""


def _cautions_lacking(stock: Any, rule: type[Rule] | None = None) -> set[str]:
    """The cautious options that a class lacks. torch's SGD has no decoupled decay, though its rule does."""
    return {*cautions_lacking(rule or RULES[stock]), *["cautious_weight_decay"] * (stock is torch.optim.SGD)}


class _TorchSubclass(WithOurStep):
    """Adds our keywords to the constructor of the torch class that is listed after it."""

    # A subclass may set it, to step by a variant of the class's rule.
    rule: ClassVar[type[Rule] | None] = None

    def __init_subclass__(cls) -> None:
        stock: Any = cls.__bases__[-1]
        if cls.__module__ != __name__:
            return  # A user's subclass inherits the constructor.
        signature = inspect.signature(stock.__init__)
        ours = {name: default for name, default in EXTRA_KEYWORDS.items() if name not in signature.parameters}
        for name in _cautions_lacking(next(base for base in RULES if issubclass(stock, base))):
            del ours[name]

        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            options = non_default({name: kwargs.pop(name) for name in ours if name in kwargs})
            norm_options = [kwargs.pop(name, default) for name, default in NORM_KEYWORDS.items()]
            check_options(options)
            stock.__init__(self, *args, **kwargs)
            self._set_norm_options(*norm_options)
            self._apply_options(options)

        keywords = [
            inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=d)
            for n, d in {**ours, **NORM_KEYWORDS}.items()
        ]
        __init__.__signature__ = signature.replace(parameters=[*signature.parameters.values(), *keywords])  # type: ignore[attr-defined]
        cls.__init__ = __init__  # type: ignore[method-assign]
        cls.__doc__ = _HELP.format(
            summary=cls.__doc__, name=cls.__name__, keywords=keyword_help([*ours, *NORM_KEYWORDS])
        )

    if TYPE_CHECKING:

        def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None: ...

    def _apply_options(self, options: dict[str, Any]) -> None:
        for settings in (self.defaults, *self.param_groups):
            settings.update({**options, **settings})
            check_options(settings)
            refuse_lossy_offload(settings)
        for group in self.param_groups:
            self._check_decay(group)

    def _unread_options(self) -> tuple[str, ...]:
        extras = () if "differentiable" in self.defaults else ("differentiable",)
        return (*_cautions_lacking(stock_class(self), self.rule), *extras)

    def _optimizer_spec(self) -> OptimizerSpec:
        spec = stock_spec(self, is_ours=True)
        return spec if self.rule is None else OptimizerSpec(self.rule, spec.fixed, widens_fp16=True)


class Adam(_TorchSubclass, torch.optim.Adam):
    """`torch.optim.Adam`, with a step that can be compiled."""


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with a step that can be compiled."""


class SGD(_TorchSubclass, torch.optim.SGD):
    """`torch.optim.SGD`, with a step that can be compiled."""


class Adadelta(_TorchSubclass, torch.optim.Adadelta):
    """`torch.optim.Adadelta`, with a step that can be compiled."""


class Adafactor(_TorchSubclass, torch.optim.Adafactor):
    """`torch.optim.Adafactor`, with a step that can be compiled."""


class Adagrad(_TorchSubclass, torch.optim.Adagrad):
    """`torch.optim.Adagrad`, with a step that can be compiled."""

    def _apply_options(self, options: dict[str, Any]) -> None:
        """Also make the state again where needed, since torch's constructor has made it in torch's format."""
        super()._apply_options(options)
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.is_floating_point()):
                storage = self._optimizer_spec().state_spec(group, param).storage
                if group.get("capturable") or not storage.is_plain_torch:
                    self._make_state(group, param)
        stepper_of(self).early_averages.mark(self)

    def state_dict(self) -> StateDict:
        """If a framework has replaced the parameters, first replace the constructor's unused state too."""
        groups = {param: group for group in self.param_groups for param in group["params"]}
        gone = [key for key in self.state if isinstance(key, torch.Tensor) and key not in groups]
        if unused := [param for param in gone if param.is_meta or not self.state[param].get("step")]:
            for param in unused:
                del self.state[param]
            for param in (param for param in groups if not self.state.get(param)):
                self._make_state(groups[param], param)
            stepper_of(self).early_averages.mark(self)
        return super().state_dict()

    @torch.no_grad()
    def _make_state(self, group: Group, param: torch.Tensor) -> None:
        spec = self._optimizer_spec()
        state = init_or_convert_state(spec.state_spec(group, param), spec.options(group), param, {})
        adopt(self.state, param, state)


class Adamax(_TorchSubclass, torch.optim.Adamax):
    """`torch.optim.Adamax`, with a step that can be compiled."""


class ASGD(_TorchSubclass, torch.optim.ASGD):
    """`torch.optim.ASGD`, with a step that can be compiled."""


class NAdam(_TorchSubclass, torch.optim.NAdam):
    """`torch.optim.NAdam`, with a step that can be compiled."""


class RAdam(_TorchSubclass, torch.optim.RAdam):
    """`torch.optim.RAdam`, with a step that can be compiled."""


class RMSprop(_TorchSubclass, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, with a step that can be compiled."""


class Rprop(_TorchSubclass, torch.optim.Rprop):
    """`torch.optim.Rprop`, with a step that can be compiled."""
