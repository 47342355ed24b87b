"""Our step under torch.compile with Inductor: called directly, and from inside a compiled function."""

import copy

import pytest
import torch
from torch.optim.lr_scheduler import OneCycleLR

import compiled_optim as co
from tests.support.configurations import COVERING, label
from tests.support.twins import CountingBackend, Twins, parameters

pytestmark = pytest.mark.filterwarnings("error:.*lr_scheduler.step:UserWarning")
SHAPES = [(7, 5), (), (9,)]


def directly(optimizer, backend):
    return torch.compile(optimizer.step, backend=backend, fullgraph=True)


def nested(optimizer, backend):
    return torch.compile(lambda: optimizer.step(), backend=backend, fullgraph=True)


@pytest.mark.parametrize(("wrap", "most_graphs"), [(directly, 1), (nested, 3)])
@pytest.mark.parametrize(("name", "options"), [COVERING[0], COVERING[1], COVERING[3], COVERING[4]], ids=label)
def test_50_steps_of_onecycle(name, options, wrap, most_graphs):
    twins, backend = Twins(name, parameters(SHAPES), target=None, **options), CountingBackend()
    twins.schedule(OneCycleLR, max_lr=0.1, total_steps=51)
    twins.run = wrap(twins.optimizer, backend)
    twins.step(50).check()
    assert 1 <= backend.graphs <= most_graphs


@pytest.mark.parametrize("wrap", [directly, nested])
@pytest.mark.parametrize("library", [co, torch.optim], ids=["ours", "stock"])
def test_after_compile_step(library, wrap):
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
        twins.run = directly(twins.optimizer, "eager")
        twins.step().check()


def test_nested_step_with_a_sparse_gradient_breaks_the_graph_and_is_right():
    twins = Twins("SGD", parameters([(4, 3)]), target=None, momentum=0.9)
    twins.run = torch.compile(lambda: twins.optimizer.step(), backend="aot_eager")
    with pytest.warns(co.FallbackWarning, match="sparse"):
        twins.step(3, gradient=lambda p: torch.randn_like(p).to_sparse()).check()
