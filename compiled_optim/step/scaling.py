"""What loss scaling, clipping and capture feed into a step, as extra scalars of its kernel."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from compiled_optim.ir.kernel import Scalar
from compiled_optim.rules.rule import Group, Rule
from compiled_optim.state.scalars import as_scalar


@dataclass
class GradScaling:
    # Multiplies each gradient as it is read.
    grad_factor: Tensor | None = None
    # 1.0 if the step must change nothing, else 0.0.
    skip: Tensor | None = None
    # By the `id` of a group: tensors at fixed addresses that stand in for its hyperparameters.
    captured: dict[int, dict[str, Tensor]] = field(default_factory=dict)

    @property
    def extras(self) -> dict[str, Tensor]:
        extras = {"grad_factor": self.grad_factor, "skip": self.skip}
        return {name: value for name, value in extras.items() if value is not None}

    def scalars(self, rule: Rule, group: Group) -> dict[str, Scalar]:
        """The scalars that a group's rows share, as floats; those on a device stay there."""
        scalars = {**rule.scalars(group), **self.captured.get(id(group), {}), **self.extras}
        return {name: as_scalar(name, value) for name, value in scalars.items()}


def gate_for(
    norm: Tensor, max_norm: float | None, inverse_scale: Tensor | None, overflowed: Tensor | None
) -> GradScaling:
    """`norm` is of the unscaled gradients. `overflowed` is an overflow that was found earlier."""
    factor, skip = inverse_scale, overflowed
    if max_norm is not None:
        # As in torch.nn.utils.clip_grad_norm_.
        clip = ((norm + 1e-6).reciprocal() * max_norm).clamp(max=1.0)
        factor = clip if factor is None else clip * factor
    if inverse_scale is not None:
        found = ~(norm < math.inf)
        skip = (found if skip is None else found | (skip != 0)).float()
    return GradScaling(factor, skip)
