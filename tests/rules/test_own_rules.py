"""An optimizer that a user defines from a rule."""

import pytest
import torch

import compiled_optim as co
from tests.support.mid_graph import mid_graph
from tests.support.twins import assert_unchanged, clones, give_gradients, parameters, snapshot


class HeavyBallRule(co.Rule):
    damped: bool
    state_keys = ("velocity",)

    def update(self, param, grad, velocity, *, lr, beta, step):
        velocity = beta * velocity + (grad / step if self.damped else grad)
        return param - lr * velocity, velocity


class HeavyBall(co.RuleOptimizer):
    rule = HeavyBallRule

    def __init__(self, params, lr=0.1, beta=0.5, damped=True, **options):
        super().__init__(params, {"lr": lr, "beta": beta, "damped": damped}, **options)


@pytest.mark.usefixtures("few_slots")
@pytest.mark.parametrize("target", ["eager", "cpu", "inductor"])
def test_it_gets_every_target_with_clipping_capture_and_masters(target):
    params = parameters([(40, 3), (5,)], torch.bfloat16)
    optimizer = HeavyBall(params, maximize=True, capturable=True, master_weights=True)
    co.compile_step(optimizer, target, max_grad_norm=1.0, strict=True)
    weights = [param.detach().double() for param in params]
    velocities = [torch.zeros_like(weight) for weight in weights]
    give_gradients(params)
    replay = co.capture(optimizer)
    for step in range(1, 6):
        give_gradients(params)
        norm = torch.cat([param.grad.double().flatten() for param in params]).norm()
        for weight, velocity, param in zip(weights, velocities, params, strict=True):
            weight -= 0.1 * velocity.mul_(0.5).sub_(param.grad.double() / norm / step)
        replay()
    masters = [optimizer.state[param]["master_param"] for param in params]
    torch.testing.assert_close(masters, [weight.float() for weight in weights])
    assert [bucket.target for bucket in co.explain(optimizer).buckets] == [target]


def test_a_choice_may_differ_between_groups():
    first, second = clones(parameters([(4,)]) * 2)
    optimizer = co.compile_step(HeavyBall([{"params": [first]}, {"params": [second], "damped": False}]))
    for _ in range(2):
        first.grad = second.grad = torch.ones(4)
        optimizer.step()
    torch.testing.assert_close(first - second, torch.full((4,), 0.05))


@pytest.mark.parametrize("shapes", [[(2, 2), (2,), ()], [(2,), (), (2, 2)], [(), (2, 2), (2,)]], ids=str)
@pytest.mark.parametrize("traced", [False, True])
def test_a_choice_may_be_made_for_some_parameters_only(shapes, traced):
    class ByShapeRule(co.Rule):
        halved: bool = False
        negated: bool = False

        @classmethod
        def param_choices(cls, param):
            return [{"negated": True}, {}, {"halved": True}][param.dim()]

        def update(self, param, grad):
            return (param + grad * (0.5 if self.halved else -1 if self.negated else 1),)

    params = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = type("ByShape", (co.RuleOptimizer,), {"rule": ByShapeRule})(params, {}, fused=True)
    step = (
        torch.compile(mid_graph(optimizer), backend="aot_eager", fullgraph=True) if traced else optimizer.step
    )
    for _ in range(4):  # The native checks join after the first steps.
        step()
    assert [param.unique().item() for param in params] == [(-4, 4, 2)[len(shape)] for shape in shapes]


def test_a_choice_that_the_parameter_gives_needs_no_default():
    class ByRankRule(co.Rule):
        rank: int

        @classmethod
        def param_choices(cls, param):
            return {"rank": param.dim()}

        def update(self, param, grad):
            return (param * 0 + self.rank,)

    give_gradients(params := parameters([(2,), (2, 2)]))
    type("ByRank", (co.RuleOptimizer,), {"rule": ByRankRule})(params, {}).step()
    assert [param.unique().item() for param in params] == [1, 2]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda p, g, lr: (p.sub_(g / g.norm()),), "must not change its arguments"),
        (lambda p, g, lr: (p - g / g.norm().item(),), "reads a tensor's value"),
        (lambda p, g, lr: ((p - g).sum(),), "in the shape that it came in"),
        (lambda p, g, lr: (p - torch.rand_like(g),), "must not draw random numbers, but calls rand_like"),
        (lambda p, g, lr: (p.sub_(g),), "must not change its arguments"),
        (lambda p, g, lr: (p - g if lr > 0 else p,), "reads a tensor's value"),
        (lambda p, g, lr: p - g, "must return a tuple of 1 tensors"),
    ],
)
def test_a_rule_that_targets_would_get_wrong_is_refused(formula, message):
    class Wrong(co.Rule):
        def update(self, param, grad, *, lr):
            return formula(param, grad, lr)

    class Optimizer(co.RuleOptimizer):
        rule = Wrong

    give_gradients(params := parameters())
    optimizer = Optimizer(params, {"lr": 0.1})
    before = snapshot(optimizer)
    with pytest.raises(TypeError, match=message):
        optimizer.step()
    assert_unchanged(optimizer, before)


def test_a_missing_rule_or_hyperparameter_is_named():
    with pytest.raises(TypeError, match="rule must be a subclass of Rule"):
        co.RuleOptimizer(parameters(), {"lr": 0.1})
    with pytest.raises(TypeError, match="HeavyBallRule needs 'beta'"):
        co.RuleOptimizer.__init__(HeavyBall.__new__(HeavyBall), parameters(), {"lr": 0.1, "damped": True})


class RememberingRule(co.Rule):
    """It has no scalars, and returns its own arguments."""

    state_keys = ("previous", "older", "untouched")

    def update(self, param, grad, previous, older, untouched):
        return param + grad, param, previous, untouched


class Remembering(co.RuleOptimizer):
    rule = RememberingRule


@pytest.mark.usefixtures("few_slots")
@pytest.mark.parametrize("target", ["eager", "cpu", "inductor"])
def test_a_rule_may_keep_old_values(target):
    param = torch.zeros(70_000, requires_grad=True)
    param.grad, optimizer = (
        torch.ones_like(param),
        co.compile_step(Remembering([param], {}), target, strict=True),
    )
    for _ in range(3):
        optimizer.step()
    state = optimizer.state[param]
    assert [t.unique().item() for t in (param, state["previous"], state["older"], state["untouched"])] == [
        3,
        2,
        1,
        0,
    ]
