"""torch takes a 0-d fp64 CPU tensor for a float, and drops a graph's writes to it. They must all be kept."""

import pytest
import torch

import compiled_optim as co
from tests.support.authors import assert_agree, descend, ours, params_of, theirs
from tests.support.mid_graph import mid_graph
from tests.support.slow import slowly
from tests.support.twins import CountingBackend, clones, parameters, reference

WRITES = {
    "add_": lambda count: count.add_(1),
    "copy_": lambda count: count.copy_(count + 1),
    "a chain": lambda count: count.mul_(1).add_(1),
    "out": lambda count: torch.add(count, 1, out=count),
}


@pytest.fixture
def fp64_by_default():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def in_a_graph(optimizer, backend):
    backend = CountingBackend("aot_eager") if backend == "unknown" else backend
    return torch.compile(mid_graph(optimizer), backend=backend, fullgraph=True)


@pytest.mark.parametrize("write", WRITES)
def test_our_backend_keeps_them(write):
    def program(count, total):
        WRITES[write](count)
        return total.add_(count).cumsum(0)  # This op goes to Inductor, and so through AOTAutograd.

    count, total = torch.zeros((), dtype=torch.float64), torch.zeros(2)
    compiled = torch.compile(program, backend="compiled_optim", fullgraph=True)
    compiled(count, total)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(count, total)
        compiled(count, total)
    assert (count.item(), total.tolist()) == (3, [6, 6])


@pytest.mark.parametrize("backend", ["aot_eager", *map(slowly, ("inductor", "compiled_optim", "unknown"))])
def test_a_schedule_free_group_counts(backend):
    name, params = "AdamWScheduleFree", parameters([(), (3,)], torch.float64)
    expected = descend(theirs(name, clones(params)), range(6))
    optimizer = ours(name, params, capturable=True)
    step = in_a_graph(optimizer, backend)
    descend(optimizer, range(2), step)
    with torch.compiler.set_stance("fail_on_recompile"):
        descend(optimizer, range(2, 6), step)
    assert_agree(optimizer, expected, 1e-12)


@pytest.mark.usefixtures("fp64_by_default")
@pytest.mark.parametrize(
    ("library", "name", "backend"),
    [
        (co, "NAdam", "unknown"),
        (torch.optim, "NAdam", "compiled_optim"),
        slowly(co, "ASGD", "unknown"),
        slowly(co, "NAdam", "inductor"),
        slowly(co, "ASGD", "inductor"),
        slowly(torch.optim, "ASGD", "compiled_optim"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_scalar_weights_and_state(library, name, backend):
    params = parameters([(), (3,)], torch.float64)
    expected = descend(reference(name, clones(params), lr=0.1), range(4))
    optimizer = getattr(library, name)(params, lr=0.1)
    step = in_a_graph(optimizer, backend) if library is co else torch.compile(optimizer.step, backend=backend)
    descend(optimizer, range(4), step)
    found, wanted = ((params_of(own), own.state_dict()["state"]) for own in (optimizer, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-12, atol=1e-12)


@pytest.mark.filterwarnings("ignore:.*separate graphs")
@pytest.mark.parametrize("is_broken", [False, True], ids=["one graph", "separate graphs"])
def test_a_models_buffer_in_a_training_step(is_broken):
    weight, calls = torch.zeros(2, requires_grad=True), torch.zeros((), dtype=torch.float64)

    def loss_of():
        if is_broken:
            torch._dynamo.graph_break()
        calls.add_(1)
        return (weight * calls).sum()

    train = co.compile_train_step(loss_of, co.SGD([weight], lr=1.0))
    for _ in range(3):
        train()
    assert (calls.item(), weight.tolist()) == (3, [-6, -6])
