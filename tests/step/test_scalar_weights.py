"""A 0-d fp32 value turns fp64 when it meets a hyperparameter. No rule or option may trip over that."""

import pytest
import torch

import compiled_optim as co
from tests.support.authors import descend, ready
from tests.support.slow import slow_if

RULES = {
    "Prodigy": {"d0": 0.1, "decouple": False, "slice_p": 2},
    "Adam": {"lr": 0.1, "cautious": True},
    "Lamb": {"lr": 0.1},
    "Lars": {"lr": 0.1, "momentum": 0.9},
    "Adafactor": {"lr": 0.1},
    "Lion": {"lr": 0.1, "cautious": True},
    "AdEMAMix": {"lr": 0.1, "cautious": True},
    "AdamWScheduleFree": {"lr": 0.1, "track_norms": True},
    "RMSprop": {"lr": 0.1, "centered": True, "track_norms": True},
}


@pytest.mark.parametrize(
    ("name", "target"),
    [
        slow_if(target == "cpu" and name != "Prodigy", name, target)
        for name in RULES
        for target in ("eager", "cpu")
    ],
)
def test_one_steps_as_a_vector_in_fp64_does(name, target):
    def trained(weight, target):
        options = {"weight_decay": 0.1, "max_grad_norm": 0.5, "ema_decay": 0.9, **RULES[name]}
        optimizer = ready(getattr(co, name)([weight.requires_grad_()], **options))
        descend(co.compile_step(optimizer, target, strict=True), range(3))
        return weight.item(), optimizer.state[weight]["ema"].item()

    expected = trained(torch.tensor([2.0], dtype=torch.float64), "eager")
    assert trained(torch.tensor(2.0), target) == pytest.approx(expected, rel=1e-5)
    assert expected[0] != 2


def test_a_clipped_gradient_reaches_a_rule_in_fp32():
    class MomentumRule(co.Rule):
        state_keys = ("average",)

        def update(self, param, grad, average, *, lr):
            assert grad.dim() or grad.dtype == torch.float32  # A rule that asks gets the weight as 0-d.
            average = torch.lerp(average, grad, 0.5)
            return param - lr * average / grad.norm(), average

    class Momentum(co.RuleOptimizer):
        rule = MomentumRule

    weight = torch.tensor(2.0, requires_grad=True)
    optimizer, weight.grad = Momentum([weight], {"lr": 1.0}, max_grad_norm=1.0), torch.tensor(4.0)
    optimizer.step()
    assert (weight.item(), optimizer.state[weight]["average"].item()) == pytest.approx((1.5, 0.5))
