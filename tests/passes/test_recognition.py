"""Adam and momentum are recognised by their math."""

import itertools

import pytest
import torch

from compiled_optim import passes
from tests.support.graphs import applied, ops, scalar, tensors

FIRST_MOMENTS = {
    "lerp": lambda m, g, b: m.copy_(torch.lerp(m, g, (1 - b).float())),
    "mul add": lambda m, g, b: m.mul_(b).add_((1 - b) * g),
    "difference": lambda m, g, b: m.add_((g - m) * (1 - b)),
    "constants": lambda m, g, b: m.mul_(0.9).add_(g, alpha=0.1),
}
SECOND_MOMENTS = {
    "addcmul": lambda v, g: v.mul_(0.99).addcmul_(g, g, value=1 - 0.99),
    "power": lambda v, g: v.copy_(0.99 * v + 0.01 * g**2),
}
STEPS = {
    "paper": lambda p, m, v, lr, c1, c2: p.sub_(lr * (m / c1) / ((v / c2).sqrt() + 1e-3)),
    "folded into the step size": lambda p, m, v, lr, c1, c2: p.sub_(
        lr * c2.sqrt() / c1 * m / (v.sqrt() + 1e-3)
    ),
    "addcdiv": lambda p, m, v, lr, c1, c2: p.addcdiv_(m, (v.sqrt() / c2.sqrt()).add_(1e-3), value=-0.1),
    "in the denominator": lambda p, m, v, lr, c1, c2: p.addcdiv_(m, (v.sqrt() + 1e-3) / (-lr / c1)),
    "reciprocal": lambda p, m, v, lr, c1, c2: p.sub_((v**0.5 + 1e-3).reciprocal() * m * lr),
    "decay in the update": lambda p, m, v, lr, c1, c2: p.sub_(lr * (m / (v.sqrt() + 1e-3) + 0.3 * p)),
}


def recognised(first="lerp", second="addcmul", step="paper", decay="none", lr=0.1, dtype=torch.float32):
    def adam(p, m, v, g, lr, beta, count):
        if decay == "l2":
            g = g + 0.2 * p
        elif decay != "none":
            p.mul_(1 - lr * 0.3 if decay == "decoupled" else 0.9)
        FIRST_MOMENTS.get(first, first)(m, g, beta)
        SECOND_MOMENTS.get(second, second)(v, g)
        result = STEPS.get(step, step)(p, m, v, lr, 1 - beta**count, 1 - 0.99**count)
        return result if isinstance(result, list) else None

    inputs = [*tensors(4, dtype=dtype), scalar(lr), scalar(0.8), scalar(3.0)]
    gm, matches = applied(passes.recognise_adam, adam, inputs, before=[passes.canonicalise])
    assert ops(gm).count("apply_adam_w") == matches
    return matches


@pytest.mark.parametrize("decay", ["none", "l2", "decoupled"])
@pytest.mark.parametrize("step", STEPS)
def test_spellings_of_the_step(step, decay):
    assert recognised(step=step, decay=decay) == 1


@pytest.mark.parametrize(("first", "second"), list(itertools.product(FIRST_MOMENTS, SECOND_MOMENTS)))
def test_spellings_of_the_moments(first, second):
    assert recognised(first, second) == 1


def test_a_decay_that_goes_on_at_lr_zero():
    assert recognised(decay="independent", lr=0.0) == 1


def returns_the_denominator(p, m, v, lr, c1, c2):
    denominator = v.sqrt() + 1e-3
    p.sub_(lr * m / denominator)
    return [denominator]


NEAR_MISSES = {
    "eps inside the root": {"step": lambda p, m, v, lr, c1, c2: p.sub_(lr * m / (v + 1e-3).sqrt())},
    "a maximum under the root": {
        "step": lambda p, m, v, lr, c1, c2: p.sub_(m / (v.clamp_min(0.5).sqrt() + 1))
    },
    "no root": {"step": lambda p, m, v, lr, c1, c2: p.sub_(lr * m / (v + 1e-3))},
    "weights that do not sum to one": {"first": lambda m, g, b: m.mul_(b).add_(g)},
    "nearly one": {"second": lambda v, g: v.mul_(0.99).addcmul_(g, g, value=0.010001)},
    "absolute value": {"second": lambda v, g: v.lerp_(g.abs(), 0.01)},
    "a step size from the moment": {
        "step": lambda p, m, v, lr, c1, c2: p.sub_(m.norm() * m / (v.sqrt() + 1))
    },
    "an intermediate read elsewhere": {"step": returns_the_denominator},
    "fp64": {"dtype": torch.float64, "first": "mul add"},
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_misses_stay_elementwise(case):
    assert recognised(**NEAR_MISSES[case]) == 0


def test_several_chains_in_one_graph():
    def step(*rows):
        for p, m, v, g in (rows[:4], rows[4:]):
            m.lerp_(g, 0.1)
            v.lerp_(g * g, 0.01)
            p.addcdiv_(m, v.sqrt() + 1e-3, value=-0.1)

    assert applied(passes.recognise_adam, step, tensors(8), before=[passes.canonicalise])[1] == 2


MOMENTUM = {
    "plain": (1, lambda p, b, g, mu: p.add_(b.mul_(mu).add_(g), alpha=-0.1)),
    "dampened, with L2": (1, lambda p, b, g, mu: p.sub_(0.1 * b.mul_(mu).add_(g + 0.2 * p, alpha=0.7))),
    "nesterov": (1, lambda p, b, g, mu: p.sub_(0.1 * (g + mu * b.copy_(g + mu * b)))),
    "nesterov with another factor": (0, lambda p, b, g, mu: p.sub_(g + 0.5 * b.mul_(mu).add_(g))),
    "decoupled decay": (0, lambda p, b, g, mu: p.mul_(0.9).sub_(b.mul_(mu).add_(g))),
    "sign": (0, lambda p, b, g, mu: p.sub_(b.mul_(mu).add_(g).sign())),
}


@pytest.mark.parametrize("case", MOMENTUM)
def test_momentum(case):
    expected, step = MOMENTUM[case]
    inputs = [*tensors(3), scalar(0.9)]
    gm, matches = applied(passes.recognise_momentum, lambda *t: [step(*t)][1:], inputs, [passes.canonicalise])
    assert matches == ops(gm).count("apply_momentum") == expected
