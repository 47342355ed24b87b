"""What Transformer Engine's two optimizers share: settings kept as attributes, and `zero_grad`."""

import warnings
from typing import Any, ClassVar

from compiled_optim.optim.base import WithOurStep
from compiled_optim.state.groups import params_of
from compiled_optim.storage.options import DEFAULTS


class FusedBase(WithOurStep):
    # torch pickles only defaults, groups and state.
    _SETTINGS: ClassVar[tuple[str, ...]]
    _SET_FOR_ALL_GROUPS: ClassVar[tuple[str, ...]] = ()
    use_decoupled_grad = False

    def _keep_set_grad_none(self, set_grad_none: bool | None) -> None:
        self.set_grad_none = set_grad_none
        if set_grad_none is not None:
            message = "set_grad_none is deprecated: pass set_to_none to zero_grad"
            warnings.warn(message, DeprecationWarning, stacklevel=3)

    def _unread_options(self) -> tuple[str, ...]:
        names = *DEFAULTS, "cautious", "differentiable", "amsgrad", *self._SET_FOR_ALL_GROUPS
        return tuple(name for name in names if not getattr(self, name, False))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **{name: getattr(self, name) for name in self._SETTINGS}}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Clear `.grad`, or only `.decoupled_grad` if that is what the step reads."""
        if None not in (set_to_none, self.set_grad_none) and set_to_none != self.set_grad_none:
            raise ValueError(
                f"set_to_none={set_to_none} contradicts the constructor's set_grad_none={self.set_grad_none}"
            )
        drops = next((choice for choice in (set_to_none, self.set_grad_none) if choice is not None), True)
        if not self.use_decoupled_grad:
            return super().zero_grad(set_to_none=drops)
        param: Any
        for param in params_of(self):
            if drops:
                param.decoupled_grad = None
            elif getattr(param, "decoupled_grad", None) is not None:
                param.decoupled_grad.zero_()
