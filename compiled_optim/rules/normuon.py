"""NorMuon (Li et al., 2025), as Microsoft's dion defines it: Muon, with each row's step evened out."""

from torch import Tensor

from compiled_optim.ir.ops import portable_lerp
from compiled_optim.ir.stages import Shape, StateShape
from compiled_optim.rules.muon import MuonRule, is_flattened
from compiled_optim.rules.terms import decayed_weight

_TINY = 1e-8


def _one_per_row(flatten: bool | None) -> StateShape:
    def shape_for(shape: Shape) -> Shape:
        return (
            (*shape[:1], *[1] * (len(shape) - 1)) if is_flattened(flatten, len(shape)) else (*shape[:-1], 1)
        )

    return shape_for


# Made once, since equal rules must have equal shapes.
_VARIANCE_SHAPES = {flatten: _one_per_row(flatten) for flatten in (None, False, True)}


class NorMuonRule(MuonRule):
    @property
    def state_keys(self) -> tuple[str, ...]:
        return ("momentum_buffer", "variance_neuron")

    @property
    def state_shapes(self) -> dict[str, StateShape]:
        return {"variance_neuron": _VARIANCE_SHAPES[self.flatten]}

    def update(  # type: ignore[override]
        self, param: Tensor, grad: Tensor, buffer: Tensor, variance: Tensor,
        *, lr: Tensor, momentum: Tensor, muon_beta2: Tensor, weight_decay: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        buffer, update = self.with_momentum(buffer, grad, momentum)
        changes, variances = [], []
        for block, average in zip(self.blocks(update), self.blocks(variance), strict=True):
            direction = self.orthogonal(block, 1.0)
            squares = (direction * direction).sum(-1, keepdim=True)
            variances.append(portable_lerp(average, squares / max(block.shape[-1], 1), 1 - muon_beta2))
            scales = (variances[-1].sqrt() + _TINY).reciprocal()
            # The matrix keeps the norm that it had. Both norms come from the rows' sums.
            norm = squares.sum(-2, keepdim=True).sqrt()
            scaled_norm = (squares * scales * scales).sum(-2, keepdim=True).sqrt().clamp(min=_TINY)
            changes.append(direction * (scales * (norm / scaled_norm) * (lr * self.gain(block))))
        param = self.apply_update(param, decayed_weight(param, lr, weight_decay), self.joined(changes, param))
        return param, buffer, self.joined(variances, variance)
