"""On large buckets the `eager` target rewrites the formula to work in place, and gives the same bits."""

import pytest
import torch

import compiled_optim as co
from compiled_optim.targets import eager
from tests.support.configurations import EVERY_RULE, FORMATS, build, label
from tests.support.twins import parameters, snapshot

# One tensor that is cut, with a short last piece, and enough small ones to be joined twice.
SHAPES = [(5003,), (3, 7), *[(200,)] * 12]


@pytest.fixture
def compare(monkeypatch):
    monkeypatch.setattr(eager, "_THREAD_PIECE", 2048)
    monkeypatch.setattr(eager, "_MOST_THREADS", 1)
    found, rewritten = [], eager._rewritten
    monkeypatch.setattr(eager, "_rewritten", lambda key: found.append(rewritten(key)) or found[-1])

    def train(make, dtype, threshold):
        monkeypatch.setattr(eager, "_WORTH_REWRITING", threshold)
        torch.manual_seed(0)
        params = parameters(SHAPES, dtype)
        optimizer = make(params)
        for step in range(3):
            for param in params:
                param.grad = torch.randn_like(param)
            params[0].grad[:4] = torch.tensor([0.0, -0.0, float("inf"), float("nan")])
            if step == 1:  # Its count then differs from the others', and so do its scalars.
                params[1].grad = None
            before = params[0].grad.clone()
            optimizer.step()
            torch.testing.assert_close(params[0].grad, before, rtol=0, atol=0, equal_nan=True)
        return snapshot(optimizer)

    def compare(make, dtype=torch.float32, is_rewritten=True):
        expected = train(make, dtype, 1 << 60)
        assert not found
        torch.testing.assert_close(train(make, dtype, 0), expected, rtol=0, atol=0, equal_nan=True)
        assert {program is not None for program in found} == {is_rewritten}

    return compare


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(("name", "options"), EVERY_RULE, ids=label)
def test_every_rule(name, options, dtype, compare):
    compare(lambda params: build(name, params, None, **options), dtype)


# Block-wise state always runs as written.
@pytest.mark.parametrize("name", [name for name in FORMATS if "int8" not in name])
def test_every_storage_format(name, compare):
    dtype, options = FORMATS[name]
    compare(lambda params: build("AdamW", params, None, **options), dtype)


def test_clipping(compare):
    compare(lambda params: co.compile_step(co.AdamW(params), "eager", max_grad_norm=0.5))


def swaps(param, grad, a, b, lr):
    return a - lr * grad, param, a


def reads_an_old_value_late(param, grad, a, b, lr):
    new = a + grad
    return param - lr * a / (b.abs() + 1), new, new


def views_an_operand(param, grad, a, b, lr):
    old = a.detach()
    return param - lr * grad, a + grad, old * 2


def changes_a_temporary(param, grad, a, b, lr):
    moved = a + grad
    product = lr * moved
    moved.detach().mul_(3)
    return param - product / (b * b + 1), moved, torch.sin(product).add_(b)


def has_constants(param, grad, a, b, lr):
    return (
        param - torch.tensor(0.5) * grad * a,
        torch.add(a, grad, alpha=2),
        torch.where(grad > 0, 1.0, 2 * b),
    )


def overflows_a_scalar(param, grad, a, b, lr):
    return param - lr * 1e300 * grad / (b + 1), lr * 1e300 * grad * grad, b


def changes_a_scalar(param, grad, a, b, lr):
    rate = lr * 2
    moved = param - rate * grad
    return moved, a + rate.mul_(3) * grad, b


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "formula",
    [
        swaps,
        reads_an_old_value_late,
        views_an_operand,
        changes_a_temporary,
        has_constants,
        overflows_a_scalar,
        changes_a_scalar,
    ],
)
def test_own_rules(formula, dtype, compare):
    class OwnRule(co.Rule):
        state_keys = ("a", "b")

        def update(self, param, grad, a, b, *, lr):
            return formula(param, grad, a, b, lr)

    class Own(co.RuleOptimizer):
        rule = OwnRule

    compare(lambda params: Own(params, {"lr": 0.1}), dtype, formula is not changes_a_scalar)
