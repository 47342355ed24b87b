"""On the `cpu` target, a stage's kernel itself spreads and reduces along long rows."""

import pytest
import torch

import compiled_optim as co
from tests.support.random_rules import optimizer_of
from tests.support.slow import slowly
from tests.support.staged import assert_like_the_rule, run, staged, step_by_the_rule
from tests.support.twins import give_gradients, parameters

# Around both ends of the range of lengths, with tails, several tiles, a stack, and one for several threads.
SHAPES = [(9, 255), (9, 256), (70, 301), (1, 3000), (2, 16384), (2, 16385), (130, 1031)]
STACKS = [(3, 70, 257), (2, 2, 1500)]


def every_extent(grad):
    spread = grad
    for dims in ((-1,), (-2,), (-2, -1)):
        spread = spread + grad.mean(dims, keepdim=True) + (grad - 9).amax(dims, keepdim=True)
        spread = spread + grad.abs().amax(dims, keepdim=True)
    return spread * grad.sum().tanh() / (spread * grad).amax()


@pytest.mark.parametrize("dtype", [torch.float32, slowly(torch.float64)], ids=str)
def test_sums_and_maxima_of_every_extent(dtype):
    torch.manual_seed(0)
    give_gradients(params := parameters([*STACKS, *[(1, *shape) for shape in SHAPES]], dtype))
    params[0].grad[1, 69, 256] = float("nan")
    expected = [param.detach().double() - every_extent(param.grad.double()) for param in params]
    co.compile_step(optimizer_of(every_extent)(params, {"lr": 1.0}), "cpu", strict=True).step()
    bound = 1e-5 if dtype == torch.float32 else 1e-12
    found = [param.double() for param in params]
    torch.testing.assert_close(found, expected, rtol=bound, atol=bound, equal_nan=True)


def test_adafactor_on_any_number_of_threads():
    runs = [run(co.compile_step(staged("adafactor", SHAPES), "cpu", strict=True, threads=n)) for n in (1, 3)]
    assert_like_the_rule("adafactor", runs[0], SHAPES)
    torch.testing.assert_close(*runs, rtol=0, atol=0)


class Evened(co.RuleOptimizer):
    class rule(co.Rule):
        state_keys = ("exp_avg",)

        def update(self, param, grad, exp_avg, *, lr):
            # Maxima do not depend on the order, so the bits are those of plain torch.
            exp_avg = exp_avg + grad * grad.amax(-1, keepdim=True) * grad.amax(-2, keepdim=True)
            return param - lr * exp_avg, exp_avg


@pytest.mark.parametrize(
    ("dtype", "options"),
    [slowly(torch.float32, {"state_dtype": "int8"}), slowly(torch.bfloat16, {"stochastic_rounding": True})],
    ids=str,
)
def test_blocks_and_positions(dtype, options):
    runs = []
    for is_compiled in (True, False):
        torch.manual_seed(0)
        optimizer = Evened(parameters([(70, 288)], dtype), {"lr": 0.125}, **options)
        if is_compiled:
            co.compile_step(optimizer, "cpu", strict=True)
        runs.append(run(optimizer, None if is_compiled else lambda: step_by_the_rule(optimizer)))  # noqa: B023
    torch.testing.assert_close(*runs, rtol=0, atol=0)
