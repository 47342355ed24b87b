"""Our step under torch.compile: called directly, and from inside a compiled function."""

import copy

import pytest
import torch
from torch.optim.lr_scheduler import OneCycleLR

import compiled_optim as co
from tests.support.configurations import COVERING, WITH_A_RULE, build, label
from tests.support.features import dynamo_traces_an_instances_step
from tests.support.mid_graph import mid_graph
from tests.support.processes import in_new_process
from tests.support.slow import slow_if, slowly
from tests.support.twins import CountingBackend, Twins, assert_unchanged, give_gradients, parameters, snapshot

pytestmark = pytest.mark.filterwarnings("error:.*lr_scheduler.step:UserWarning")
SHAPES = [(7, 5), (), (9,)]


def directly(optimizer, backend):
    return torch.compile(optimizer.step, backend=backend, fullgraph=True)


def nested(optimizer, backend):
    return torch.compile(mid_graph(optimizer), backend=backend, fullgraph=True)


@pytest.mark.parametrize(
    ("name", "options", "wrap", "most_graphs"),
    [
        slow_if(
            (index, wrap) not in ((0, directly), (3, directly), (3, nested)), *COVERING[index], wrap, most
        )
        for index in (0, 1, 3, 4)
        for wrap, most in ((directly, 1), (nested, 3))
    ],
    ids=label,
)
def test_50_steps_of_onecycle(name, options, wrap, most_graphs):
    twins, backend = Twins(name, parameters(SHAPES), target=None, **options), CountingBackend()
    twins.schedule(OneCycleLR, max_lr=0.1, total_steps=51)
    twins.run = wrap(twins.optimizer, backend)
    twins.step(50).check()
    assert 1 <= backend.graphs <= most_graphs


@pytest.mark.parametrize(
    ("library", "wrap"),
    [(co, directly), slowly(co, nested), (torch.optim, directly), (torch.optim, nested)],
    ids=["ours-directly", "ours-nested", "stock-directly", "stock-nested"],
)
def test_after_compile_step(library, wrap):
    if library is torch.optim and wrap is nested and not dynamo_traces_an_instances_step():
        twins = Twins(params=parameters(SHAPES), library=library)
        twins.run = torch.compile(lambda: twins.optimizer.step())
        assert twins.step(3).check().report.buckets[0].target == "cpu"
        pytest.skip("this torch takes that step between graphs")
    twins = Twins(params=parameters(SHAPES), library=library).schedule(OneCycleLR, max_lr=0.1, total_steps=60)
    plain, backend = twins.step(3).run, CountingBackend()
    twins.run = wrap(twins.optimizer, backend)
    twins.step(50).check()
    assert 1 <= backend.graphs <= 3
    twins.run = plain
    assert twins.step(3).check().report.buckets[0].target == "cpu"


def test_default_backend_no_gradients_closure_and_loading():
    twins = Twins(params=parameters(SHAPES), target=None)
    twins.run = torch.compile(twins.optimizer.step, fullgraph=True)
    twins.step(2, missing={0, 1, 2}).step(2).check()
    twins.optimizer.load_state_dict(copy.deepcopy(twins.reference.state_dict()))

    def closure(params):
        loss = sum(p.square().sum() for p in params)
        loss.backward()
        return loss

    with torch._dynamo.config.patch(error_on_recompile=True):
        loss = twins.run(lambda: closure(twins.params))
    torch.testing.assert_close(loss, twins.reference.step(lambda: closure(twins.expected)))
    assert twins.check().report.buckets[0].target == "cpu"


def test_optimizers_do_not_share_a_recompile_limit():
    for count in range(1, torch._dynamo.config.recompile_limit + 3):
        twins = Twins("SGD", parameters([(2,)] * count), target=None)
        twins.run = directly(twins.optimizer, CountingBackend("eager"))
        twins.step().check()


def test_nested_step_with_a_sparse_gradient_breaks_the_graph_and_is_right():
    twins = Twins("SGD", parameters([(4, 3)]), target=None, momentum=0.9)
    twins.run = torch.compile(lambda: twins.optimizer.step(), backend="aot_eager")
    with pytest.warns(co.FallbackWarning, match="sparse"):
        twins.step(3, gradient=lambda p: torch.randn_like(p).to_sparse()).check()


@pytest.mark.parametrize("backend", ["inductor", "aot_eager", "compiled_optim"])
def test_missing_gradients_and_more_tensors_compile_nothing(backend):
    twins = Twins(target=None).schedule(OneCycleLR, max_lr=0.1, total_steps=30)
    twins.run = directly(twins.optimizer, backend)
    compilations = twins.step().report.compilations
    with torch.compiler.set_stance("fail_on_recompile"):
        for pattern in range(16):
            twins.step(missing={bit for bit in range(4) if pattern >> bit & 1})
        twins.schedulers.clear()
        twins.add_group(parameters([(n,) for n in range(1, 100)]))
        report = twins.step(2).check().report
    assert report.compilations == compilations
    assert [(bucket.target, bucket.tensors) for bucket in report.buckets] == [("cpu", 104)]


@pytest.mark.parametrize(("name", "options"), [COVERING[0], slowly(*COVERING[3])], ids=label)
def test_a_traced_step_is_one_op_that_follows_a_schedule(name, options, monkeypatch):
    from torch._inductor import compile_fx

    graphs, inductor = [], compile_fx.compile_fx
    monkeypatch.setattr(
        compile_fx, "compile_fx", lambda gm, *a, **k: graphs.append(gm) or inductor(gm, *a, **k)
    )
    twins = Twins(name, parameters(SHAPES), target=None, **options)
    twins.add_group(parameters([(n,) for n in range(1, 9)], torch.float64))
    twins.schedule(OneCycleLR, max_lr=0.1, total_steps=31).run = nested(twins.optimizer, "inductor")
    report = twins.step(30).check(tolerance=2e-5).report
    assert [(bucket.target, bucket.tensors) for bucket in report.buckets] == [("cpu", 3), ("cpu", 8)]
    calls = [[str(node.target) for node in gm.graph.nodes if node.op.startswith("call")] for gm in graphs]
    assert 1 <= len(calls) <= 3 and all(own.count("compiled_optim.update.default") == 1 for own in calls)
    # All else is a few ops for each of the two groups' hyperparameters.
    assert len(calls[-1]) < 60


def first_kernel_built_inside_a_graph():
    twins = Twins("SGD", parameters([(3,)]), target=None)
    twins.run = nested(twins.optimizer, "aot_eager")
    return [bucket.target for bucket in twins.step().check().report.buckets]


def test_a_kernel_can_be_built_inside_a_running_graph():
    assert in_new_process(first_kernel_built_inside_a_graph) == ["cpu"]


def test_another_backend_gets_only_torchs_ops():
    seen = []

    def backend(gm, inputs):
        seen.extend(str(node.target) for node in gm.graph.nodes)
        return gm.forward

    def where_our_kernels_would_break_the_graph(optimizer, backend):
        return torch.compile(lambda: optimizer.step(), backend=backend)

    for wrap in (directly, where_our_kernels_would_break_the_graph):
        twins = Twins(params=parameters(SHAPES), target=None)
        twins.run, seen[:] = wrap(twins.optimizer, backend), []
        twins.step(3).check()
        assert any("sqrt" in name for name in seen) and not any("compiled_optim" in name for name in seen)


@pytest.mark.parametrize("wrap", [directly, nested])
def test_our_backends_options_choose_the_target(wrap):
    twins = Twins(params=parameters(SHAPES))
    step = twins.optimizer.step if wrap is directly else mid_graph(twins.optimizer)
    twins.run = torch.compile(step, backend="compiled_optim", options={"target": "eager"}, fullgraph=True)
    assert twins.step(3).check().report.buckets[0].target == "eager"


def test_a_kernel_that_the_target_lacks_goes_to_the_callers_backend():
    class SquashedRule(co.Rule):
        def update(self, param, grad, *, lr):
            return (param - lr * grad.erf(),)

    class Squashed(co.RuleOptimizer):
        rule = SquashedRule

    (param,) = parameters([(5,)])
    param.grad, optimizer = torch.ones(5), Squashed([param], {"lr": 0.5})
    expected = param.detach() - 0.5 * param.grad.erf()
    directly(optimizer, "aot_eager")()
    torch.testing.assert_close(param.detach(), expected)
    report = co.explain(optimizer)
    assert report.buckets[0].target == "torch.compile" and "erf" in report.fallbacks[0]


def test_one_compiled_function_steps_several_optimizers():
    step = torch.compile(lambda optimizer: mid_graph(optimizer)(), backend="aot_eager", fullgraph=True)
    pair = [Twins(params=parameters(SHAPES), target=None) for _ in range(2)]
    for twins in pair * 2:
        twins.run = lambda twins=twins: step(twins.optimizer)
        assert twins.step().check().report.buckets[0].tensors == 3


@pytest.mark.parametrize("backend", ["inductor", slowly("aot_eager")])
def test_what_the_traced_function_does_around_the_step_counts(backend):
    """Gradients, the lr and a choice of formula are set in the graph, and the weight is read after."""

    def train(optimizer, params, x):
        for param in params:
            param.grad = param.detach() * x
        optimizer.param_groups[0]["lr"].mul_(0.5)
        optimizer.param_groups[0]["weight_decay"] = 0.25
        before = params[0].detach().clone()
        optimizer.step()
        return params[0].detach() - before

    twins = Twins("SGD", parameters(SHAPES), target=None, lr=torch.tensor(0.5), momentum=0.9, dampening=0.5)
    compiled = torch.compile(train, backend=backend, fullgraph=True)
    for x in torch.rand(4):
        torch.testing.assert_close(
            compiled(twins.optimizer, twins.params, x), train(twins.reference, twins.expected, x)
        )
    torch.testing.assert_close(twins.params, twins.expected)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("backend", ["inductor", slowly("aot_eager")])
def test_a_traced_step_with_a_parameter_that_is_listed_twice(backend):
    ours, theirs = (torch.ones(5, requires_grad=True) for _ in range(2))
    step = nested(co.AdamW([ours, ours], lr=0.1), backend)
    reference = torch.optim.AdamW([theirs, theirs], lr=0.1, foreach=False)
    with pytest.warns(co.FallbackWarning, match="share memory"):
        for _ in range(3):
            ours.grad = theirs.grad = torch.randn(5)
            step()
            reference.step()
    torch.testing.assert_close(ours, theirs)


def test_a_traced_step_refuses_state_that_does_not_fit():
    twins = Twins(params=parameters([(3,), (4,)]), target=None).step()
    twins.optimizer.state[twins.params[1]]["exp_avg"] = torch.zeros(2)
    before = snapshot(twins.optimizer)
    with pytest.raises(RuntimeError, match=r"'exp_avg' has shape \(2,\)"):
        nested(twins.optimizer, "aot_eager")()
    assert_unchanged(twins.optimizer, before)


@pytest.mark.parametrize("name", WITH_A_RULE)
def test_fused_means_compiled(name):
    params = parameters()
    give_gradients(params)
    for fused, target in ((True, "cpu"), (None, "eager"), (False, "eager")):
        optimizer = build(name, params, None, fused=fused)
        for own in (optimizer, copy.deepcopy(optimizer)):
            give_gradients(own.param_groups[0]["params"])
            own.step()
            assert {bucket.target for bucket in co.explain(own).buckets} == {target}


def test_where_dynamo_compiles_nothing_new_the_step_is_the_plain_one():
    twins = Twins(params=parameters(SHAPES))
    twins.run = torch._dynamo.run(twins.optimizer.step)
    assert twins.step(2).check().report.buckets[0].target == "cpu"


def test_explain_follows_a_subclass_that_calls_our_step():
    class Logged(co.AdamW):
        def step(self):
            super().step()

    twins = Twins(params=parameters([(4, 3), (5,)]), target=None)
    twins.optimizer = co.compile_step(Logged(twins.params, lr=1e-2), strict=True)
    report = twins.step(3).check().report
    assert report.target == "auto" and report.graphs
    assert {bucket.target for bucket in report.buckets} == {"cpu"}
