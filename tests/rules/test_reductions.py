"""Users' rules that are not element-wise, beside the same formula in plain torch."""

import math

import pytest
import torch

import compiled_optim as co
from tests.support.mid_graph import mid_graph
from tests.support.random_rules import optimizer_of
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


@pytest.mark.parametrize("name", DIRECTIONS)
def test_any_shape(name):
    shapes = [(35, 130), (1, 5), (2, 35, 1)] if name != "a product" else [(35, 130), (2, 5, 1)]
    give_gradients(params := parameters(shapes * 2, torch.float64))
    expected = [param.detach() - 0.1 * DIRECTIONS[name](param.grad) for param in params]
    co.compile_step(optimizer_of(DIRECTIONS[name])(params, {"lr": 0.1}), "cpu", strict=True).step()
    torch.testing.assert_close(params, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    "direction",
    [
        lambda g: g * g[:, :128].sum(),
        lambda g: g * g[..., :256].sum(-1, keepdim=True),
        lambda g: g / g.sum() if g.is_same_size(g.mT) else g,
        lambda g: g * g.sum() if g.is_same_size(g.mean(-1, True)) else g,
    ],
)
def test_sizes_that_a_rule_reads_without_asking_for_the_shape(direction):
    give_gradients(params := parameters([(2, 2000), (3, 3), (4, 1)], torch.float64))
    expected = [param.detach() - direction(param.grad) for param in params]
    optimizer_of(direction)(params, {"lr": 1.0}).step()
    torch.testing.assert_close(params, expected)


def test_every_way_to_walk_a_grid():
    """Pieces of whole matrices, of rows and of one row; tensors for one thread and for all."""

    def direction(g):
        matrices = g.amax((1, 2), keepdim=True) + g.mean((1, 2), keepdim=True)
        return g.mean(1, True) * g.amax(2, True) + g.amin(1, True) * g.mean(2, True) + matrices * g.std()

    shapes = [
        (16_000, 3, 3),
        (40, 30, 31),
        (70, 7, 7),
        (20_000, 1, 1),
        (9, 2, 4),
        (3, 2500, 8),
        (2, 300, 290),
        (2, 70, 4100),
        (2, 9000, 1),
    ]
    give_gradients(params := parameters(shapes))
    expected = [param.detach() - direction(param.grad.double()).float() for param in params]
    co.compile_step(optimizer_of(direction)(params, {"lr": 1.0}), "cpu", strict=True).step()
    torch.testing.assert_close(params, expected)


@pytest.mark.parametrize("target", ["cpu", "eager"])
@pytest.mark.parametrize("reduction", [torch.mean, torch.amax, torch.median])
def test_a_reduction_of_the_weight_sees_its_old_value(reduction, target):
    class Rule(co.Rule):
        state_keys = ("summary", "before")
        state_shapes = {"summary": "tensor", "before": "tensor"}  # noqa: RUF012

        def update(self, param, grad, summary, before):
            return param - grad + summary, reduction(param), summary

    give_gradients(params := parameters([(4, 8)]))
    optimizer = co.compile_step(type("Optimizer", (co.RuleOptimizer,), {"rule": Rule})(params, {}), target)
    before = torch.zeros(())
    for _ in range(2):
        expected = {"summary": reduction(params[0].detach()), "before": before}
        optimizer.step()
        torch.testing.assert_close({key: optimizer.state[params[0]][key] for key in expected}, expected)
        before = expected["summary"]


SEEN = {
    "fp64 against overflow": (lambda g: (g / g.double().norm()).float(), 1e25),
    "fp64 against cancellation": (
        lambda g: g * ((g.double() + 1e4).square().mean() - (g.double() + 1e4).mean().square()).float(),
        1.0,
    ),
    "an fp16 mean of a sum that overflows": (lambda g: g * 0 + g.abs().half().mean(), 1e4),
    "dim": (lambda g: g / g.norm() if g.dim() else g, 100.0),
    "dtype": (lambda g: g / g.norm() if g.dtype == torch.float64 else g, 1.0),
    "remainder and relu": (lambda g: g % 0.3 + g % -2 + g.relu(), 3.0),
}


@pytest.mark.parametrize("name", SEEN)
def test_a_rule_means_what_it_does_on_plain_tensors(name):
    direction, scale = SEEN[name]
    params = parameters([(4, 8), ()], torch.float64 if name == "dtype" else torch.float32)
    for param in params:
        param.grad = torch.randn_like(param) * scale
    expected = [param.detach() - 0.5 * direction(param.grad) for param in params]
    co.compile_step(optimizer_of(direction)(params, {"lr": 0.5}), "cpu", strict=True).step()
    torch.testing.assert_close(params, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("backend", ["aot_eager", lambda gm, inputs: gm.forward], ids=["op", "foreign"])
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_0d_weight_is_0d_under_torch_compile(backend, is_inside):
    give_gradients(params := parameters([()]))
    expected = params[0].detach() - params[0].grad
    optimizer = optimizer_of(SEEN["dim"][0])(params, {"lr": 1.0})
    torch.compile(mid_graph(optimizer) if is_inside else optimizer.step, backend=backend, fullgraph=True)()
    torch.testing.assert_close(params[0], expected)


def test_a_size_that_only_a_function_of_torchs_reads_is_the_weights():
    def direction(g):
        return g * torch.nn.functional.kl_div(g, g * g, reduction="batchmean")

    give_gradients(params := parameters([(4, 5), (7, 5)]))
    expected = [param.detach() - direction(param.grad) for param in params]
    optimizer_of(direction)(params, {"lr": 1.0}).step()
    torch.testing.assert_close(params, expected)


def test_a_rule_may_make_a_matrix_without_naming_a_device():
    give_gradients(params := parameters([(4, 4)] * 2))
    expected = [param.detach() - param.grad - torch.eye(4) for param in params]
    optimizer_of(lambda g: g + torch.eye(4))(params, {"lr": 1.0}).step()
    torch.testing.assert_close(params, expected)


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
