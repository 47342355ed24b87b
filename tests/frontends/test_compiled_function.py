"""A compiled function that calls `step` keeps the order of its work, and Dynamo meets few of its tensors."""

from dataclasses import dataclass

import pytest
import torch
from torch._dynamo.variables.builder import VariableBuilder

import compiled_optim as co
from compiled_optim.frontends.dynamo import traced
from tests.support.mid_graph import mid_graph
from tests.support.slow import slow, slow_if, slowly
from tests.support.twins import assert_unchanged, give_gradients, parameters, reference, snapshot

# A large eps makes Adam depend on the size of the gradients.
OPTIONS = {"lr": 0.1, "eps": 1.0}
# Where a step is taken.
BETWEEN, AFTER, INSIDE = "between graphs", "after the graph", "inside the graph"


def clips_first(run, x):
    # Older releases cannot trace `clip_grad_norm_`.
    norm = sum(param.grad.square().sum() for param in run.params).sqrt()
    for param in run.params:
        param.grad.mul_((0.5 / norm).clamp(max=1))
    run.optimizer.step()


def sets_gradients_first(run, x):
    for param in run.params:
        param.grad = param.detach() * x
    run.optimizer.step()


def drops_a_gradient_first(run, x):
    run.params[0].grad = None
    run.optimizer.step()


def reads_weights_first(run, x):
    weight = run.params[0].detach()
    product, copy = weight * x, weight.clone()
    run.optimizer.step()
    return product, copy, weight


def reads_weights_on_both_sides(run, x):
    before = run.params[0].detach() * x
    run.optimizer.step()
    return run.params[0].detach() * x - before


def sets_the_lr_first(run, x):
    run.optimizer.param_groups[0]["lr"] = run.next_lr
    run.optimizer.step()


def halves_the_lr_first(run, x):
    run.optimizer.param_groups[0]["lr"] *= 0.5
    run.optimizer.step()


def sets_the_lr_afterwards(run, x):
    run.optimizer.step()
    run.optimizer.param_groups[0]["lr"] = run.next_lr


def schedules_first(run, x):
    run.scheduler.step()
    run.optimizer.step()


def schedules_and_zeroes_afterwards(run, x):
    run.optimizer.step()
    run.scheduler.step()
    run.optimizer.zero_grad()


def drops_gradients_afterwards(run, x):
    run.optimizer.step()
    for param in run.params:
        param.grad = None


def reads_state_afterwards(run, x):
    run.optimizer.step()
    return run.optimizer.state[run.params[0]]["exp_avg"] * x


def steps_twice(run, x):
    run.optimizer.step()
    run.optimizer.step()


def steps_two_optimizers(run, x):
    run.optimizer.step()
    run.second.step()


def steps_in_a_loop(run, x):
    for optimizer in (run.optimizer, run.second):
        optimizer.step()


def steps_through_map(run, x):
    def halve_and_step(optimizer):
        run.params[0].grad.mul_(0.5)
        optimizer.step()

    return list(map(halve_and_step, (run.optimizer, run.second)))


def steps_in_a_helper_and_goes_on(run, x):
    sets_the_lr_first(run, x)
    return run.params[0].detach() * x


def steps_in_an_argument(run, x):
    weight = run.params[0].detach()
    with torch.no_grad():
        return (lambda _: weight * x)(run.optimizer.step())


def rebinds_the_optimizer(run, x):
    optimizer = run.optimizer
    run.optimizer, run.second = run.second, optimizer
    optimizer.step()


def has_a_closure(run, x):
    def closure():
        for param in run.params:
            param.grad = param.detach() * x
        return run.params[0].detach().sum()

    return run.optimizer.step(closure)


def trains(run, x):
    run.optimizer.zero_grad()
    loss = sum((param * x).square().sum() for param in run.params)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(run.params, 0.5)
    run.optimizer.step()
    return loss.detach()


def has_backward_in_a_closure(run, x):
    def closure():
        loss = (run.params[0] * x).square().sum()
        loss.backward()
        return loss.detach()

    return run.optimizer.step(closure)


@torch.no_grad()
def is_without_grad(run, x):
    if run.next_lr is not None:
        run.optimizer.step()
    else:
        run.second.step()


# With `fullgraph=True`, where its first step is taken. None if torch's own code breaks its graph.
PROGRAMS = {
    clips_first: AFTER,
    sets_gradients_first: AFTER,
    drops_a_gradient_first: AFTER,
    reads_weights_first: AFTER,
    sets_the_lr_first: AFTER,
    halves_the_lr_first: AFTER,
    rebinds_the_optimizer: AFTER,
    has_a_closure: AFTER,
    is_without_grad: AFTER,
    reads_weights_on_both_sides: INSIDE,
    sets_the_lr_afterwards: INSIDE,
    drops_gradients_afterwards: INSIDE,
    reads_state_afterwards: INSIDE,
    steps_twice: INSIDE,
    steps_two_optimizers: INSIDE,
    steps_in_a_loop: INSIDE,
    steps_through_map: INSIDE,
    steps_in_a_helper_and_goes_on: INSIDE,
    steps_in_an_argument: INSIDE,
    schedules_first: None,
    schedules_and_zeroes_afterwards: None,
    trains: None,
    has_backward_in_a_closure: None,
}
# Each of the others compiles for seconds.
QUICK = {
    (drops_a_gradient_first, AFTER),
    (sets_the_lr_first, AFTER),
    (rebinds_the_optimizer, AFTER),
    (is_without_grad, AFTER),
    (drops_a_gradient_first, BETWEEN),
    (sets_the_lr_afterwards, BETWEEN),
    (steps_in_a_loop, BETWEEN),
    (schedules_and_zeroes_afterwards, BETWEEN),
}


@dataclass
class Run:
    params: list
    optimizer: torch.optim.Optimizer
    second: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler
    next_lr: float = 0.1


def ours(name, params, **options):
    return getattr(co, name)(params, **options)


def start(make, shapes=((4, 3), (5,)), **options):
    torch.manual_seed(0)
    params = parameters(shapes)
    optimizer, second = make("AdamW", params, **OPTIONS, **options), make("SGD", params, lr=0.25)
    return Run(params, optimizer, second, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))


def outcome(program, run, calls=3):
    """All that can be seen after each call."""
    seen = []
    for call in range(calls):
        torch.manual_seed(call)
        give_gradients(run.params)
        run.next_lr = 0.3 / (1 + call)
        result = program(run, torch.tensor(1.5 + call))
        grads = [param.grad for param in run.params]
        seen.append((result, snapshot(run.optimizer), grads, run.optimizer.param_groups[0]["lr"]))
    return seen


@pytest.fixture
def inside(monkeypatch):
    """A list that gains an item whenever the op in a graph takes a step."""
    steps, take = [], traced._take
    monkeypatch.setattr(traced, "_take", lambda *args: steps.append(None) or take(*args))
    return steps


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize(
    ("program", "place"),
    [
        slow_if((program, place) not in QUICK, program, place)
        for program, whole in PROGRAMS.items()
        for place in filter(None, (BETWEEN, whole))
    ],
)
def test_the_order_is_eager_torchs(program, place, inside):
    run = start(ours)
    actual = outcome(torch.compile(program, fullgraph=place != BETWEEN), run)
    torch.testing.assert_close(actual, outcome(program, start(reference)))
    assert bool(inside) == (place == INSIDE)
    assert [bucket.target for bucket in co.explain(run.optimizer).buckets] == ["cpu"]


@pytest.mark.parametrize(
    "program", [steps_through_map, steps_in_a_helper_and_goes_on, steps_in_an_argument, steps_twice]
)
def test_a_step_that_only_looks_last_stays_in_its_place(program):
    def sgd(make):
        return lambda name, params, **options: make("SGD", params, lr=0.5)

    actual = outcome(torch.compile(program, backend="eager", fullgraph=True), start(sgd(ours), [(3,)]), 1)
    torch.testing.assert_close(actual, outcome(program, start(sgd(reference), [(3,)]), 1))


@pytest.mark.parametrize(
    ("program", "fullgraph"),
    [(is_without_grad, True), (is_without_grad, False), slowly(has_a_closure, True)],
)
def test_hooks_run_around_the_step_in_its_grad_mode(program, fullgraph):
    def hooked(run):
        def shrink(*_):
            weight = run.params[0].detach() if torch.is_grad_enabled() else run.params[1]
            weight.mul_(0.5)

        run.optimizer.register_step_pre_hook(shrink)
        run.optimizer.register_step_post_hook(shrink)
        return run

    actual = outcome(torch.compile(program, fullgraph=fullgraph), hooked(start(ours)))
    torch.testing.assert_close(actual, outcome(program, hooked(start(reference))))


@slow
@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_norm_and_the_skips_that_are_read_afterwards_are_this_steps(fullgraph):
    optimizer = co.AdamW(params := parameters([(4,)]), max_grad_norm=1, skip_nonfinite=True, capturable=True)

    @torch.compile(fullgraph=fullgraph)
    def step():
        optimizer.step()
        return optimizer.grad_norm * 1, optimizer.skipped_steps * 1

    for value, skips in ((1.0, 0), (torch.inf, 1), (3.0, 1)):
        params[0].grad = torch.full((4,), value)
        assert [number.item() for number in step()] == [2 * value, skips]


@pytest.mark.parametrize(("fullgraph", "updates"), [(True, False), slowly(False, True)])
def test_our_scaler_needs_no_capturable_optimizer(fullgraph, updates, inside):
    run, expected, scaler = start(ours), start(reference), co.GradScaler(4.0)

    @torch.compile(fullgraph=fullgraph)
    def step():
        if updates:
            return scaler.step(run.optimizer), scaler.update()
        return scaler.step(run.optimizer)

    for overflows in (False, True, False):
        give_gradients(expected.params)
        for param, twin in zip(run.params, expected.params, strict=True):
            param.grad = scaler.scale(twin.grad * (torch.inf if overflows else 1))
        step()
        if not updates:
            scaler.update()
        if not overflows:
            expected.optimizer.step()
    torch.testing.assert_close(snapshot(run.optimizer), snapshot(expected.optimizer))
    assert scaler.get_scale() == 2.0 and not inside


@pytest.mark.parametrize("fullgraph", [False, True])
def test_dynamo_meets_no_more_tensors_when_there_are_more(fullgraph, monkeypatch):
    met, wrap = [], VariableBuilder.__call__
    monkeypatch.setattr(
        VariableBuilder, "__call__", lambda self, value: met.append(value) or wrap(self, value)
    )

    def count(tensors, compiled):
        torch._dynamo.reset()
        run, met[:] = start(ours, [(2,)] * tensors), []
        outcome(compiled, run, 2)
        assert co.explain(run.optimizer).buckets[0].tensors == tensors
        return sum(isinstance(value, torch.Tensor) for value in met)

    def program(run, x):
        run.params[0].grad.mul_(x)
        sets_the_lr_first(run, x)

    few, many = (count(n, torch.compile(program, backend="eager", fullgraph=fullgraph)) for n in (2, 50))
    assert 0 < few == many


def test_what_changes_between_calls_compiles_nothing():
    run, expected = start(ours), start(reference)
    step = torch.compile(lambda: run.optimizer.step(), fullgraph=True)
    step()
    with torch.compiler.set_stance("fail_on_recompile"):
        for twin, take in ((run, step), (expected, expected.optimizer.step)):
            torch.manual_seed(1)
            for index in range(3):
                twin.params += parameters([(3,)])
                twin.optimizer.add_param_group({"params": twin.params[-1:], "lr": 0.5 + index})
                give_gradients(twin.params)
                twin.params[index].grad = None
                take()
    torch.testing.assert_close(snapshot(run.optimizer), snapshot(expected.optimizer))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_refusal_reaches_the_caller(fullgraph):
    run = start(ours)
    compiled = torch.compile(sets_the_lr_first, fullgraph=fullgraph)
    outcome(compiled, run, 1)
    run.optimizer.state[run.params[1]]["exp_avg"] = torch.zeros(2)
    before = snapshot(run.optimizer)
    with pytest.raises(RuntimeError, match=r"'exp_avg' has shape \(2,\)"):
        compiled(run, None)
    assert_unchanged(run.optimizer, before)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_our_backends_options_choose_the_target(fullgraph):
    run, options = start(ours), {"target": "eager"}
    outcome(
        torch.compile(sets_the_lr_first, backend="compiled_optim", options=options, fullgraph=fullgraph), run
    )
    assert co.explain(run.optimizer).target == "eager"


@pytest.mark.skipif(not hasattr(torch._dynamo, "error_on_graph_break"), reason="this torch lacks it")
def test_a_caller_that_forbids_graph_breaks_gets_none(inside):
    run = start(ours, [(3,)])
    give_gradients(run.params)
    step = mid_graph(run.second)

    @torch.compile(backend="eager")
    def forbidding():
        with torch._dynamo.error_on_graph_break(True):
            step()

    forbidding()
    assert inside
