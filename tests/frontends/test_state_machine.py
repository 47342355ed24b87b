"""Whatever a user or a framework does between steps, in any order, gives the reference's weights."""

import sys

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import compiled_optim as co
from tests.support.configurations import EVERY_RULE
from tests.support.features import adagrad_makes_missing_state, dynamo_traces_an_instances_step
from tests.support.slow import slow_if
from tests.support.twins import Twins, parameters, through_a_file
from tests.support.ways_in import WAYS, enter

shapes = st.lists(st.lists(st.integers(0, 6), max_size=3), min_size=1, max_size=3)
places = st.integers(0, 50)
# Rprop and Lion take a sign, which rounding can flip; they have tests of their own.
LEFT_OUT = ("Rprop", "Lion", *([] if adagrad_makes_missing_state() else ["Adagrad"]))
SMOOTH = [configuration for configuration in EVERY_RULE if configuration[0] not in LEFT_OUT]
# A count for each group, and a rule with reductions.
OTHERS = [(name, {"eps": 1e-6, "weight_decay": 0.1}) for name in ("FusedAdam", "Lamb")]


class Training(RuleBasedStateMachine):
    way = "compile_step"
    # If set, it replaces the configuration that is drawn.
    other = None

    @initialize(
        configuration=st.sampled_from(SMOOTH), library=st.sampled_from([co, torch.optim]), shapes=shapes
    )
    def start(self, configuration, library, shapes):
        torch.manual_seed(0)
        torch._dynamo.reset()
        (name, options), way = self.other or configuration, WAYS[self.way]
        library = (
            co if way.options or self.other else library
        )  # Not all of torch's classes can be capturable.
        if self.way.startswith("inside") and not dynamo_traces_an_instances_step():
            library = co
        self.twins = Twins(name, parameters(shapes), library=library, target=None, **options, **way.options)
        self.is_fused_adam = name == "FusedAdam"  # It takes no fp64 weights.
        self.twins.run = enter(way, self.twins.optimizer)
        self.step(set(), 1, False)

    def teardown(self):
        """Whatever was done last must meet a step too."""
        if hasattr(self, "twins") and sys.exc_info()[0] is None:
            self.step(set(), 1, False)
            self.weights_are_torchs()

    def each(self, place):
        for optimizer, params in zip(self.twins.both, (self.twins.params, self.twins.expected), strict=True):
            yield optimizer, params, place % len(params)

    @rule(missing=st.sets(st.integers(0, 5)), times=st.integers(1, 3), plain_layout=st.booleans())
    def step(self, missing, times, plain_layout):
        gradient = (lambda p: torch.randn(p.shape, dtype=p.dtype)) if plain_layout else torch.randn_like
        if self.is_fused_adam:  # It counts a step without gradients, which not every way can take.
            missing = missing - {0}
        self.twins.step(times, missing, gradient)
        assert {bucket.target for bucket in self.twins.report.buckets} <= {WAYS[self.way].runs_on}

    @rule(place=places, lr=st.floats(1e-4, 0.05), decay=st.sampled_from([0, 0.1]), as_tensor=st.booleans())
    def schedule(self, place, lr, decay, as_tensor):
        for optimizer in self.twins.both:
            group = optimizer.param_groups[place % len(optimizer.param_groups)]
            group.update(lr=torch.tensor(lr) if as_tensor else lr, weight_decay=decay)

    @precondition(lambda self: len(self.twins.optimizer.param_groups) < 4)
    @rule(shapes=shapes, dtype=st.sampled_from([torch.float32, torch.float64]))
    def add_group(self, shapes, dtype):
        self.twins.add_group(parameters(shapes, torch.float32 if self.is_fused_adam else dtype), lr=0.02)

    @rule(crossed=st.booleans())
    def save_and_load(self, crossed):
        saved = [through_a_file(optimizer.state_dict()) for optimizer in self.twins.both]
        for optimizer, checkpoint in zip(self.twins.both, saved[:: -1 if crossed else 1], strict=True):
            optimizer.load_state_dict(checkpoint)
        for group in self.twins.reference.param_groups:
            group.update(foreach=False, capturable=False)

    @rule(place=places, reversed_strides=st.booleans())
    def replace_data(self, place, reversed_strides):
        for _, params, index in self.each(place):
            params[index].data = restrided(params[index].data, reversed_strides) + 0.5

    @rule(place=places, reversed_strides=st.booleans())
    def replace_state(self, place, reversed_strides):
        for optimizer, params, index in self.each(place):
            if state := optimizer.state.get(params[index]):
                optimizer.state[params[index]] = {k: restrided(v, reversed_strides) for k, v in state.items()}

    @rule(place=places, keeps_state=st.booleans())
    def replace_parameter(self, place, keeps_state):
        for optimizer, params, index in self.each(place):
            old, new = params[index], torch.nn.Parameter(params[index].detach().clone())
            params[index] = new
            for group in optimizer.param_groups:
                group["params"] = [new if param is old else param for param in group["params"]]
            if (state := optimizer.state.pop(old, None)) and keeps_state:
                optimizer.state[new] = state

    @precondition(lambda self: not self.is_fused_adam)
    @rule(place=places, dtype=st.sampled_from([torch.float32, torch.float64]))
    def cast(self, place, dtype):
        for _, params, index in self.each(place):
            params[index].grad = None
            params[index].data = params[index].data.to(dtype)
        # Only torch's needs its state cast too.
        self.twins.reference.load_state_dict(self.twins.reference.state_dict())

    @invariant()
    def weights_are_torchs(self):
        torch.testing.assert_close(self.twins.params, self.twins.expected, rtol=2e-5, atol=2e-5)


def restrided(tensor, reverse):
    order = list(range(tensor.dim()))[:: -1 if reverse else 1]
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(order)


def run(way, examples, steps, other=None):
    with torch._dynamo.config.patch(recompile_limit=100):
        machine = type("Training", (Training,), {"way": way, "other": other})
        run_state_machine_as_test(
            machine, settings=settings(max_examples=examples, stateful_step_count=steps)
        )


@pytest.mark.parametrize(
    "way",
    [slow_if(way in ("inside inductor", "inside aot_eager", "inside compiled_optim"), way) for way in WAYS],
)
def test_training(way):
    # Where most changes compile a graph, each example costs seconds.
    run(way, *(40, 30) if way == "compile_step" else (3, 12) if WAYS[way].traces else (12, 30))


@pytest.mark.parametrize("other", OTHERS, ids=lambda other: other[0])
@pytest.mark.parametrize(
    "way", [slow_if(way not in ("compile_step", "capture", "step_in_backward"), way) for way in WAYS]
)
def test_training_with_other_classes(way, other):
    run(way, *(3, 12) if WAYS[way].traces else (4, 25), other)
