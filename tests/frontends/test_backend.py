"""`torch.compile(..., backend="compiled_optim")`."""

import copy
import gc
import subprocess
import sys
import weakref

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR

import compiled_optim as co
from compiled_optim.frontends.dynamo import backend, compiled_graph
from compiled_optim.targets.cpu import target as cpu
from tests.support.features import inductor_writes_complex_tensors
from tests.support.slow import slowly
from tests.support.twins import CountingBackend, Twins, parameters

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
SHAPES = [(7, 5), (33,), (2, 3, 4)]


@pytest.fixture
def graphs(monkeypatch):
    """Each graph with tensor work that the backend compiles."""
    compiled, compile_graph = [], compiled_graph.compile_graph

    def record(*args):
        graph = compile_graph(*args)
        compiled.extend([graph] if graph.report else [])
        return graph

    monkeypatch.setattr(compiled_graph, "compile_graph", record)
    return compiled


def through_backend(name="AdamW", params=None, library=torch.optim, target="auto", **options):
    twins = Twins(name, params or parameters(SHAPES), target=None, library=library, **options)
    twins.run = torch.compile(twins.optimizer.step, backend="compiled_optim", options={"target": target})
    return twins


def test_found_by_name_without_an_import(tmp_path):
    script = (
        "import torch; x = torch.ones(3)\n"
        "torch.compile(lambda x: x.mul_(2), backend='compiled_optim')(x); assert x.tolist() == [2] * 3"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.usefixtures("few_slots")
@pytest.mark.parametrize(
    ("foreach", "target"), [(False, "cpu"), (True, "cpu"), slowly(False, "inductor"), (True, "inductor")]
)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        slowly("Adam", {"amsgrad": True, "maximize": True}),
    ],
    ids=["AdamW", "SGD", "amsgrad"],
)
def test_stock_optimizers_over_50_steps_of_onecycle(name, options, foreach, target, graphs):
    twins = through_backend(name, target=target, foreach=foreach, **options)
    twins.schedule(OneCycleLR, max_lr=0.1, total_steps=51).step(50).check()
    assert 1 <= len(graphs) <= 3
    for graph in graphs:
        assert graph.report.other_ops_run_by == "eager"
        assert [(bucket.target, bucket.tensors) for bucket in graph.last] == [(target, 3)]


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_warm_up_from_zero_with_zero_gradients(amsgrad, foreach):
    twins = through_backend(foreach=foreach, amsgrad=amsgrad).schedule(
        LambdaLR, lr_lambda=lambda step: step % 3 / 3
    )
    twins.step(4, gradient=torch.zeros_like).check().step(4).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("target", ["cpu", "inductor"])
@pytest.mark.usefixtures("few_slots")
def test_rounding_between_16_bit_ops_is_kept(target, dtype):
    def kahan(weight, error):
        error.add_(-(2.0**-13))
        before = weight.clone()
        weight.add_(error)
        error.add_(before.sub_(weight))

    results = []
    for step in (kahan, torch.compile(kahan, backend="compiled_optim", options={"target": target})):
        results.append([torch.ones(301, dtype=dtype), torch.zeros(301, dtype=dtype)])
        for _ in range(200):
            step(*results[-1])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert results[1][0][0] < 0.99


def test_our_adamw_gives_the_same_kernel_through_both_doors(graphs):
    first = Twins().step().report.buckets[0]
    twins = Twins(params=parameters(SHAPES), target=None)
    # Behind a wrapper the backend is not known to be ours, so it gets plain ops and must find the chains.
    twins.run = torch.compile(twins.optimizer.step, backend=lambda gm, inputs: backend.backend(gm, inputs))
    twins.step(3).check()
    (second,) = graphs[0].last
    assert cpu.PROGRAMS[second._key].function is cpu.PROGRAMS[first._key].function


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float32], ids=str)
def test_odd_shapes_and_layouts(dtype):
    if dtype.is_complex and not inductor_writes_complex_tensors():
        pytest.skip("this torch's Inductor cannot write to a complex tensor")
    params = [*parameters([(), (0,), (1,), (5, 5)]), *parameters([(3,)], dtype)]
    params.append(torch.nn.Parameter(torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)))
    twins = through_backend(params=params).step(2).check()
    for weights in (twins.params, twins.expected):
        weights[3].data = weights[3].data.t()
    twins.step(2, gradient=lambda p: torch.randn(p.shape, dtype=p.dtype)).check()


def test_inputs_that_come_to_share_memory():
    def program(a, b):
        a.add_(1)
        b.mul_(2)
        a.add_(b)

    compiled = torch.compile(program, backend="compiled_optim")
    compiled(torch.ones(4), torch.ones(4))
    shared = torch.ones(4)
    with pytest.warns(co.FallbackWarning, match="share memory"):
        compiled(shared, shared.detach())
    assert shared.tolist() == [8] * 4


def test_a_float_that_reaches_inductor_does_not_recompile(graphs):
    def program(p, m, g, lr):
        p.addcdiv_(m, g, value=-lr)
        m.add_(g, alpha=lr / p.shape[0])
        return p.norm()

    actual = [torch.rand(9) + 1 for _ in range(3)]
    expected, compiled = copy.deepcopy(actual), torch.compile(program, backend="compiled_optim")
    for step in range(12):
        lr = 0.01 * step + 0.001
        torch.testing.assert_close((compiled(*actual, lr), actual), (program(*expected, lr), expected))
    assert [graph.report.other_ops_run_by for graph in graphs] == ["inductor"] * 2


def test_dynamic_shapes(graphs):
    def program(p, g, lr):
        p.sub_(g * lr / g.norm())

    # Older releases of Dynamo take the first value of a float for a constant, whatever the backend.
    fewest = CountingBackend("eager")
    for size in (3, 8, 50):
        torch.compile(program, backend=fewest, dynamic=True)(
            torch.ones(size, 2), torch.ones(size, 2), 1 / size
        )
    torch._dynamo.reset()
    compiled = torch.compile(program, backend="compiled_optim", dynamic=True)
    for size in (3, 8, 50):
        actual, grad = torch.randn(size, 2), torch.randn(size, 2)
        expected = actual.clone()
        compiled(actual, grad, 1 / size)
        program(expected, grad, 1 / size)
        torch.testing.assert_close(actual, expected)
    assert len(graphs) == fewest.graphs < 3 and graphs[-1].last[0].elements == 100


def test_a_whole_model_with_its_backward(graphs):
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.ReLU(inplace=True))
    reference, x = copy.deepcopy(model), torch.randn(5, 4)
    for module in (torch.compile(model, backend="compiled_optim"), reference):
        module(x).square().mean().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert [graph.report.other_ops_run_by for graph in graphs] == ["inductor"]


def test_a_forward_that_also_updates_a_buffer(graphs):
    def forward(weight, average, x):
        y = x * weight
        with torch.no_grad():
            average.lerp_(x, 0.25)
        return y.sum()

    results = []
    for function in (torch.compile(forward, backend="compiled_optim"), forward):
        weight, average = torch.ones(3, requires_grad=True), torch.zeros(3)
        function(weight, average, torch.arange(3.0)).backward()
        results.append((weight.grad, average, torch.is_grad_enabled()))
    torch.testing.assert_close(*results)
    assert graphs[0].last[0].tensors == 1


def test_a_dropped_optimizer_frees_its_weights():
    twins = through_backend().step(2)
    weight = weakref.ref(twins.params[0])
    del twins
    gc.collect()
    gc.collect()
    assert weight() is None


def test_options(graphs, monkeypatch):
    def run(**options):
        torch._dynamo.reset()
        return torch.compile(lambda x: x.add_(1), backend="compiled_optim", options=options)(torch.ones(2))

    for options, message in [({"target": "gpu"}, "Unknown target 'gpu'"), ({"tagret": "cpu"}, "tagret")]:
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
            run(**options)
    monkeypatch.setenv("COMPILED_OPTIM_DISABLE", "1")
    assert run().tolist() == [2, 2] and not graphs
