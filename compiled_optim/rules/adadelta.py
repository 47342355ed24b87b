"""Adadelta (Zeiler, 2012), as torch.optim defines it."""

from torch import Tensor

from compiled_optim.rules.terms import WeightDecayRule, mean_square


class AdadeltaRule(WeightDecayRule):
    state_keys = ("square_avg", "acc_delta")
    second_moments = ("square_avg", "acc_delta")

    def update(
        self, param: Tensor, grad: Tensor, square_avg: Tensor, acc_delta: Tensor,
        *, lr: Tensor, rho: Tensor, eps: Tensor, weight_decay: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        grad = self.with_l2_decay(grad, param, weight_decay)
        square_avg = mean_square(square_avg, grad, rho)
        delta = ((acc_delta + eps) / (square_avg + eps)).sqrt() * grad
        return param - lr * delta, square_avg, mean_square(acc_delta, delta, rho)
