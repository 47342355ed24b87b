"""Users' rules that are not element-wise, beside the same formula in plain torch."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import compiled_optim as co
from tests.support.twins import clones, give_gradients, parameters, train

DIRECTIONS = {
    "rows and columns": lambda g: (
        g / g.abs().amax(-1, keepdim=True) + g.amin(0) - g.mean(-1).unsqueeze(-1).sum()
    ),
    "three stages": lambda g: (g - g.mean()) / (1 + g.std(correction=0) + g.norm(1) + g.norm(math.inf)),
    "filters": lambda g: g - g.mean(tuple(range(1, g.dim())), keepdim=True) + (g > 0).sum(-2, keepdim=True),
    "masks": lambda g: g * (g > -1).amin(-1, keepdim=True) + (g > 1).amax(0),
    "a product": lambda g: g @ g.mT @ g / g.numel(),
    "only the shape": lambda g: g * g.shape[-1] ** -0.5 if g.dim() > 2 else g,
}


def optimizer_of(direction):
    class Rule(co.Rule):
        def update(self, param, grad, *, lr):
            return (param - lr * direction(grad),)

    return type("Optimizer", (co.RuleOptimizer,), {"rule": Rule})


@pytest.mark.parametrize("name", DIRECTIONS)
def test_any_shape(name):
    cls = optimizer_of(DIRECTIONS[name])

    @settings(max_examples=6)
    @given(
        st.lists(st.sampled_from([1, 2, 5, 35, 130]), min_size=2, max_size=4).filter(
            lambda s: math.prod(s) < 1e5
        )
    )
    def check(shape):
        give_gradients(params := parameters([shape] * 2, torch.float64))
        expected = [param.detach() - 0.1 * DIRECTIONS[name](param.grad) for param in params]
        co.compile_step(cls(params, {"lr": 0.1}), "cpu", strict=True).step()
        torch.testing.assert_close(params, expected, rtol=1e-9, atol=1e-9)

    check()


def test_a_nan_wins_a_maximum():
    give_gradients(params := parameters([(3, 40)]))
    params[0].grad[1, 20] = math.nan
    co.compile_step(
        optimizer_of(lambda g: g.amax(0) + g.amax(1, True))(params, {"lr": 1.0}), strict=True
    ).step()
    assert params[0].isnan().sum() == 42


class AnchoredRule(co.Rule):
    state_keys = ("start", "scale")

    @property
    def state_shapes(self):
        return {"scale": "tensor"}

    def initial(self, group):
        return {"start": lambda weight: weight, "scale": lambda weight: weight.norm()}

    def update(self, param, grad, start, scale, *, beta3):
        return start + scale * grad, start, beta3 * scale


def test_first_values_may_use_the_weight_and_betas_may_be_many():
    give_gradients(params := parameters([(4, 3), ()]))
    cls = type("Anchored", (co.RuleOptimizer,), {"rule": AnchoredRule})
    expected = [p.detach() + p.detach().norm() * 0.25 * p.grad for p in params]
    optimizer = co.compile_step(cls(params, {"betas": (0, 0, 0.5)}), strict=True)
    for _ in range(3):
        optimizer.step()
    torch.testing.assert_close(params, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "op", [torch.atan2, torch.copysign, lambda x, y: x.sigmoid(), lambda x, y: (x / y).nan_to_num(posinf=7.0)]
)
def test_element_wise_ops_equal_torchs(op, dtype):
    class Rule(co.Rule):
        def update(self, param, grad):
            return (op(param, grad),)

    values = torch.tensor(
        [0.0, -0.0, 1.0, -1.0, 1e-30, 3e38, -2e38, math.inf, -math.inf, math.nan], dtype=dtype
    )
    x, y = torch.cat(
        [torch.cartesian_prod(values, values), torch.randn(2000, 2, dtype=dtype) * 5]
    ).T.contiguous()
    x, y = (x[~y.isnan()], y[~y.isnan()]) if op is torch.copysign else (x, y)  # A NaN's sign is not kept.
    (param := x.clone()).grad = y
    co.compile_step(type("Optimizer", (co.RuleOptimizer,), {"rule": Rule})([param], {}), strict=True).step()
    torch.testing.assert_close(param, op(x, y), rtol=4 * torch.finfo(dtype).eps, atol=1e-44, equal_nan=True)


def test_a_variant_of_adamw_is_a_few_lines():
    class SignRule(co.rules.AdamRule):
        def change(self, lr, exp_avg, root, eps):
            return lr * exp_avg.sign()

    class SignAdamW(co.AdamW):
        rule = SignRule

    start = parameters([(5,)])
    ours = train(SignAdamW(clones(start), lr=0.1, weight_decay=0.5, fused=True), range(1))
    (param,) = ours.param_groups[0]["params"]
    torch.testing.assert_close(param, start[0] * 0.95 - param.grad.sign())
