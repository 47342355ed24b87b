"""Totals over all parameters, state for a group, state of any shape, and work on every n-th step."""

import copy
import warnings

import pytest
import torch

import compiled_optim as co
from compiled_optim.step import native_scan
from tests.support.random_rules import optimizer_of
from tests.support.slow import slow_if
from tests.support.twins import assert_unchanged, give_gradients, parameters, snapshot, through_a_file, train
from tests.support.ways_in import WAYS, enter
from tests.support.wider_rules import CASES, PlainSteps, make

SHAPES = [(6, 4), (6, 4), (3, 5)]
_SLOW = "compile_train_step", "inside compiled_optim", "aot_eager", "compiled_optim"
_SLOW_PAIRS = ("periodic", "inside unknown"), ("periodic", "inside aot_eager"), ("group", "inside unknown")
# The ways that cannot serve a case, with what their refusal says.
_ONE_BY_ONE = {"inside unknown": "one by one"}
REFUSED = {
    "total": {"step_in_backward": "needs all gradients first", **_ONE_BY_ONE},
    "group": {"step_in_backward": "needs all gradients first", **_ONE_BY_ONE},
    "periodic": {},
}


def pair(case, shapes=SHAPES, **options):
    params = parameters(shapes, torch.float64)
    return make(case, params, **options), PlainSteps(make(case, copy.deepcopy(params)))


def assert_same(optimizer, plain):
    for group, wanted in zip(optimizer.param_groups, plain.optimizer.param_groups, strict=True):
        torch.testing.assert_close(group["params"], wanted["params"], rtol=1e-9, atol=1e-9)
        assert group.get("distance", 0) == pytest.approx(wanted.get("distance", 0), rel=1e-9)


@pytest.mark.parametrize(
    ("case", "way"),
    [
        slow_if("inductor" in way or way in _SLOW or (case, way) in _SLOW_PAIRS, case, way)
        for case in CASES
        for way in WAYS
    ],
)
def test_each_way_in_takes_the_rules_step_or_refuses_it(case, way):
    optimizer, plain = pair(case, **WAYS[way].options)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    step, before = enter(WAYS[way], optimizer), [param.detach().clone() for param in params]
    if way in REFUSED[case]:
        give_gradients(params)
        # With fullgraph=True, torch 2.7 leaves out the text of any error that it meets in a trace.
        with pytest.raises(
            Exception, match=REFUSED[case][way] + "|^Observed exception" * (way == "inside unknown")
        ):
            step()
        return torch.testing.assert_close(params, before, rtol=0, atol=0)
    for index in range(4):
        torch.manual_seed(index)
        give_gradients(params)
        with warnings.catch_warnings():
            if way == "unknown" and case != "periodic":
                warnings.filterwarnings("ignore", ".*this one has to run in stages")
            step()
    assert_same(optimizer, plain.train(range(4)))


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_resumes_and_the_native_checks_change_nothing(case):
    native_scan.loading().result()
    optimizer, plain = pair(case)
    saved = through_a_file(train(co.compile_step(optimizer, strict=True), range(4)).state_dict())
    resumed = make(case, [param for group in optimizer.param_groups for param in group["params"]])
    resumed.load_state_dict(saved)
    assert all(type(group.get("distance", 0.0)) is float for group in saved["param_groups"])
    assert_same(train(co.compile_step(resumed, strict=True), range(4, 9)), plain.train(range(9)))


def test_a_total_leaves_out_parameters_without_a_gradient_and_spans_ranks_of_tensors():
    optimizer, plain = pair("group", [(6, 4), (5,), (), (2, 3, 4)])
    for steps in (optimizer, plain.optimizer):
        torch.manual_seed(0)
        give_gradients([param for group in steps.param_groups for param in group["params"]])
        steps.param_groups[1]["params"][0].grad = None
    optimizer.step()
    plain.step()
    assert_same(optimizer, plain)


def test_totals_can_count_elements_and_parameters():
    def direction(grad):
        return grad * co.Rule.total(torch.ones_like(grad)) + co.Rule.total(torch.ones(())) * co.Rule.total(3)

    give_gradients(params := parameters([(3, 4), (5,)]))
    expected = [param.detach() - (17 * param.grad + 2 * 6) for param in params]
    co.compile_step(optimizer_of(direction)(params, {"lr": 1.0}), strict=True).step()
    torch.testing.assert_close(params, expected)


def test_a_scaled_master_may_depend_on_a_total():
    params = parameters(SHAPES, torch.bfloat16)
    plain = PlainSteps(make("total", [param.detach().double() for param in params]))
    optimizer = co.compile_step(make("total", params, master_weights=torch.float16), strict=True)
    exact = [param for group in plain.optimizer.param_groups for param in group["params"]]
    for _ in range(2):
        give_gradients(params)
        for wide, param in zip(exact, params, strict=True):
            wide.grad = param.grad.double()
        optimizer.step()
        plain.step()
    masters = [own["master_param"].double() * own["master_param_scale"] for own in optimizer.state.values()]
    torch.testing.assert_close(masters, exact, rtol=2e-3, atol=2e-3)


def test_a_skipped_step_leaves_the_groups_state():
    optimizer = train(pair("group", capturable=True, skip_nonfinite=True)[0], range(2))
    before, distances = snapshot(optimizer), [group["distance"] for group in optimizer.param_groups]
    optimizer.param_groups[0]["params"][0].grad[0, 0] = float("inf")
    optimizer.step()
    assert_unchanged(optimizer, before)
    assert [group["distance"] for group in optimizer.param_groups] == distances


def test_periodic_work_is_done_only_for_the_parameters_whose_step_it_is():
    optimizer, plain = pair("periodic")
    decomposed = []
    for index in range(6):
        for steps in (optimizer, plain.optimizer):
            torch.manual_seed(index)
            give_gradients([param for group in steps.param_groups for param in group["params"]])
            if index == 1:  # From here on, its count is one behind.
                steps.param_groups[1]["params"][1].grad = None
        with torch.profiler.profile(record_shapes=True) as profile:
            optimizer.step()
        plain.step()
        shapes = [event.input_shapes[0] for event in profile.events() if event.name == "aten::linalg_inv_ex"]
        decomposed.append(sorted({shape[-1] for shape in shapes}))
    assert decomposed[2:] == [[6], [3], [], [6]]
    assert_same(optimizer, plain)


@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (
            lambda rule, p, g, d: (p - g, d + g.sum()),
            TypeError,
            "must make 'distance' of options and totals",
        ),
        (lambda rule, p, g, d: (p - g,), TypeError, "then each of group_keys"),
        (
            lambda rule, p, g, d: (
                p - g / rule.total(g) if p.dim() == 1 else p - g / rule.total(g * rule.total(p)),
                d,
            ),
            RuntimeError,
            "the same totals",
        ),
    ],
)
def test_what_cannot_be_right_is_refused_before_any_write(update, error, message):
    class Rule(co.Rule):
        group_keys = ("distance",)

        def update(self, param, grad, *, distance):
            return update(self, param, grad, distance)

    give_gradients(params := parameters([(3,), (3, 3)], torch.bfloat16))
    optimizer = type("Optimizer", (co.RuleOptimizer,), {"rule": Rule})(params, {"distance": 1.0})
    before = snapshot(optimizer)
    with pytest.raises(error, match=message):
        optimizer.step()
    assert_unchanged(optimizer, before)


def test_parameters_that_share_memory_are_refused_a_total():
    give_gradients(params := [torch.nn.Parameter(memory) for memory in [torch.ones(4)] * 2])
    with pytest.raises(RuntimeError, match="needs all parameters at once, but tensors share memory"):
        make("total", params).step()
    assert params[0].tolist() == [1] * 4
