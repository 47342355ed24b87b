"""Dynamo can freeze a float into a graph without a guard, so that later values are silently ignored.

Which floats it freezes differs between releases. Here each hyperparameter alone changes on every step.
"""

import lion_pytorch
import pytest
import torch

import compiled_optim as co
from tests.support.mid_graph import mid_graph
from tests.support.twins import Twins, parameters

SHAPES = [(7, 5), (9,)]
# Large enough that each moves a weight by far more than the tolerance.
FIRST = {"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.5, "weight_decay": 0.5}
# Dynamo treats a float as a constant until it has seen a second value, so the later ones matter most.
FACTORS = (0.9, 0.5, 1.3, 0.2)


def changes(options):
    """Settings that differ from the one before in a single float."""
    for name, first in options.items():
        for position in range(len(first)) if isinstance(first, tuple) else [None]:
            for factor in (*FACTORS, 1.0):
                if position is None:
                    yield {name: first * factor}
                else:
                    yield {name: tuple(v * factor if i == position else v for i, v in enumerate(first))}


def follow(twins, options=FIRST):
    twins.step(2).check()
    for change in changes(options):
        for optimizer in twins.both:
            optimizer.param_groups[0].update(change)
        twins.step().check()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor", "compiled_optim"])
@pytest.mark.parametrize("nested", [False, True], ids=["directly", "nested"])
def test_our_step_under_torch_compile(nested, backend):
    twins = Twins(params=parameters(SHAPES), target=None, **FIRST)
    step = mid_graph(twins.optimizer) if nested else twins.optimizer.step
    # With fullgraph, a graph for each value raises at Dynamo's limit and cannot pass by running eagerly.
    twins.run = torch.compile(step, backend=backend, fullgraph=True)
    follow(twins)


@pytest.mark.parametrize("foreach", [False, True])
def test_torchs_step_through_our_backend(foreach):
    twins = Twins(params=parameters(SHAPES), target=None, library=torch.optim, foreach=foreach, **FIRST)
    twins.run = torch.compile(twins.optimizer.step, backend="compiled_optim")
    # In the foreach form Dynamo guards on beta1's value, which is slow but right: 10 graphs here.
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True, recompile_limit=10 if foreach else 8):
        follow(twins)


def test_an_optimizer_without_a_rule():
    options = {name: value for name, value in FIRST.items() if name != "eps"}
    twins = Twins(params=parameters(SHAPES), target=None)
    twins.optimizer = co.compile_step(lion_pytorch.Lion(twins.params, **options), strict=True)
    twins.reference = lion_pytorch.Lion(twins.expected, **options)
    follow(twins, options)
    assert twins.report.buckets


def test_a_whole_training_step():
    def loss(params):
        return sum(param.sin().sum() for param in params)

    twins = Twins(params=parameters(SHAPES), strict=False, **FIRST)
    train = co.compile_train_step(lambda: loss(twins.params), twins.optimizer)
    for change in [{}, {}, *changes(FIRST)]:
        for optimizer in twins.both:
            optimizer.param_groups[0].update(change)
        train()
        loss(twins.expected).backward()
        twins.reference.step()
        twins.reference.zero_grad()
        twins.check()


def test_a_changing_scalar_is_rounded_before_it_is_compared_with_16_bit_values():
    def equal(values, number, tensor):
        return values == number, values.eq(number), values == tensor, values == 0.3

    values, compiled = (torch.arange(5) / 10).bfloat16(), torch.compile(equal, backend="compiled_optim")
    for index in (1, 2, 4):
        masks = compiled(values, index / 10, torch.tensor(index / 10))
        assert [mask.nonzero().tolist() for mask in masks] == [[[index]]] * 3 + [[[3]]]
