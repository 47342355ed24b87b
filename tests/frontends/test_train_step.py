"""`compile_train_step` through Inductor."""

import pytest
import torch
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import compiled_optim as co
from tests.support.slow import slowly
from tests.support.transformer import Training, Transformer

INF = float("inf")


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def squares(model, x):
    return model(x).square().mean()


def small(**options):
    return Training(nn.Linear(3, 2), squares, **options)


@pytest.mark.parametrize(
    "options", [slowly({}), {"scaled": True, "max_grad_norm": 0.5, "capturable": True}], ids=str
)
def test_a_transformer_trains_in_one_graph(options):
    before, training = graphs(), Training(Transformer(), **options)
    report = training.on_tokens([1.0, 1.0, INF if options else 1.0, 1.0, 1.0, 1.0]).check()
    assert graphs() - before == 1
    assert [graph.other_ops_run_by for graph in report.graphs] == ["inductor"]
    assert sum(bucket.tensors for bucket in report.buckets) == len(list(training.model.parameters()))


def test_accumulation_with_an_overflow_in_the_first_update():
    training = small(name="SGD", momentum=0.9, dampening=0.5, scaled=True, accumulate=3)
    for call in range(9):
        training.step(torch.randn(4, 3) * (1e18 if call == 1 else 1))
        assert bool(training.optimizer.state) == (call >= 5)
    training.check()


def test_buffers_frozen_and_unused_parameters():
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 2))
    model.unused = nn.Parameter(torch.ones(3))
    model[2].bias.requires_grad_(False)
    training = Training(model, squares)
    for _ in range(3):
        training.step(torch.randn(6, 3))
    training.check()
    assert model.unused not in training.optimizer.state


@pytest.mark.parametrize(("capturable", "reads"), [(True, 0), (False, 1)])
def test_host_reads(capturable, reads, monkeypatch):
    training, counted, item = small(scaled=True, capturable=capturable), [], torch.Tensor.item
    training.step(torch.randn(4, 3))
    monkeypatch.setattr(torch.Tensor, "item", lambda tensor: counted.append(tensor) or item(tensor))
    training.train(torch.randn(4, 3))
    # Dynamo's guards also read the hyperparameters, which are fp64 tensors that never leave the host.
    assert sum(tensor.dtype != torch.float64 for tensor in counted) == reads


def halve(param):
    param.grad.mul_(0.5)


OBSTACLES = {
    "gradient hook": lambda model, optimizer: model.weight.register_hook(lambda grad: grad * 0.5),
    "has a gradient hook": lambda model, optimizer: model.weight.register_post_accumulate_grad_hook(halve),
    "step hooks": lambda model, optimizer: optimizer.register_step_pre_hook(lambda *_: halve(model.weight)),
    "gradient node": lambda model, optimizer: (
        node := torch.autograd.graph.get_gradient_edge(model.weight).node,
        node.register_hook(lambda *_: halve(model.weight)),
    ),
    "not optimized": lambda model, optimizer: optimizer.param_groups[0]["params"].pop(),
}


@pytest.mark.parametrize("message", OBSTACLES)
def test_what_one_graph_would_skip_gets_separate_graphs(message):
    training = small(name="SGD", strict=False)
    pairs = (training.model, training.optimizer), (training.expected, training.reference)
    held = [OBSTACLES[message](*pair) for pair in pairs]
    with pytest.warns(co.FallbackWarning, match=f"separate graphs.*{message}") as caught:
        for _ in range(2):
            x = torch.randn(4, 3)
            training.train(x)
            squares(training.expected, x).backward()
            training.reference.step()
            training.reference.zero_grad()
    del held  # Until here, they kept the hooks alive.
    assert sum(w.category is co.FallbackWarning for w in caught) == 1
    training.check()
    torch.testing.assert_close(training.model.bias.grad, training.expected.bias.grad)


def test_ddps_reducer_runs():
    # The reducer outlives the group here, and a gloo group that it frees can deadlock.
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        training = small(name="SGD", strict=False)
        ddp = nn.parallel.DistributedDataParallel(training.model, init_sync=False)

        def halve_bucket(_, bucket):
            done = torch.futures.Future()
            done.set_result(bucket.buffer() * 0.5)
            return done

        ddp.register_comm_hook(None, halve_bucket)
        train, x = co.compile_train_step(lambda x: squares(ddp, x), training.optimizer), torch.randn(4, 3)
        with pytest.warns(co.FallbackWarning, match="DistributedDataParallel"):
            train(x)
        (squares(training.expected, x) * 0.5).backward()
        training.reference.step()
        training.check()
    finally:
        torch.distributed.destroy_process_group()


def test_strict_refuses_before_running():
    training = small()
    training.model.weight.register_hook(lambda grad: grad)
    with pytest.raises(RuntimeError, match="cannot be one graph: a parameter has a gradient hook"):
        training.train(torch.randn(4, 3))
    training.check()


def test_a_graph_break_gets_separate_graphs():
    def branching(model, x):
        return squares(model, x) if x.sum().item() < 100 else None

    training = Training(nn.Linear(3, 2), branching, strict=False)
    with pytest.warns(co.FallbackWarning, match="separate graphs"):
        training.step(torch.randn(4, 3))
    training.check()


def test_a_bad_batch_raises_and_the_next_is_still_one_graph():
    training = small()
    with pytest.raises(RuntimeError, match=r"reduction dim|shapes"):
        training.train(torch.randn(4, 5))
    training.step(torch.randn(4, 3))
    assert training.check().graphs


def test_disabled_and_bad_arguments(monkeypatch):
    with pytest.raises(ValueError, match="accumulate must be a positive integer"):
        small(accumulate=0)
    monkeypatch.setenv("COMPILED_OPTIM_DISABLE", "1")
    before, training = graphs(), small(max_grad_norm=0.1, scaled=True)
    training.step(torch.randn(4, 3))
    assert training.check().disabled and graphs() == before


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize(
    "loss",
    [
        lambda model, x: (x * (model[0] + model[1])).square().sum(),
        lambda model, x: (model[0] * model[1]).sum(),
        lambda model, x: (model[0] * x).sum() + model[1].sum(),
    ],
    ids=["one for both", "the other weight", "the batch, and an expanded one"],
)
def test_gradients_that_are_not_tensors_of_their_own(loss, accumulate):
    model = nn.ParameterList(torch.randn(4) for _ in range(2))
    training, x = Training(model, loss, "SGD", accumulate=accumulate), torch.randn(4)
    before = x.clone()
    for _ in range(2 * accumulate):
        training.step(x)
    assert training.check() and torch.equal(x, before)
