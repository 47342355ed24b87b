"""The harness itself: it must agree with eager on right graphs and object to wrong ones."""

import signal

import pytest
import torch
import torchair
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from tests.ascend.cases import reference_ops
from tests.ascend.ge.graph import GraphError
from tests.ascend.ge.hazards import lost_writes, unordered_readers


def lower(function, dynamic=False):
    return torch.compile(function, backend=torchair.get_npu_backend(), fullgraph=True, dynamic=dynamic)


def randn(device, count, shape=(4, 6)):
    return [torch.randn(shape).to(device) for _ in range(count)]


def scalars(device, *values):
    return [torch.tensor(float(value), device=device) for value in values]


# Each takes a tensor of either sign and a positive one.
PROGRAMS = {
    "add": lambda x, y: (x + y, x + 2, x.add(y, alpha=0.3), x.add(2, alpha=3), x + y[0]),
    "sub": lambda x, y: (x - y, x - 2, x.sub(y, alpha=0.3)),
    "rsub": lambda x, y: (1 - x, torch.rsub(x, 2, alpha=3), torch.rsub(x, y)),
    "mul_div": lambda x, y: (x * y, x * 0.3, x / y, x / 3, 3 / y, x // y, x % y),
    "unary": lambda x, y: (-x, x.abs(), x.sign(), x.floor(), x.ceil(), x.round(), x.tanh(), x.relu()),
    "roots": lambda x, y: (y.sqrt(), y.rsqrt(), y.reciprocal(), y**x, y**1.5, 0.9**x),
    "exponentials": lambda x, y: (x.exp(), x.expm1(), y.log(), y.log1p()),
    "ternary": lambda x, y: (x.lerp(y, 0.1), x.addcmul(x, y), x.addcdiv(x, y), x.addcdiv(x, y, value=-0.3)),
    "limits": lambda x, y: (
        x.maximum(y), x.minimum(y), x.clamp(-0.5, 0.5), x.clamp(max=0.1), x.clamp_min(0.1), x.clamp(-y, y),
    ),
    "comparisons": lambda x, y: (x < y, x <= 0, x > y, x >= 0, x == y, x != 0, x.isinf(), x.isfinite()),
    "logic": lambda x, y: (
        (x > 0) & (y > 1), (x > 0) | (y > 1), ~(x > 0), torch.logical_and(x > 0, y > 1),
        torch.logical_or(x > 0, y > 1), torch.logical_not(x > 0), (x > 0).any(), (x > 0).all(),
    ),
    "where": lambda x, y: (torch.where(x > 0, x, y), torch.where(x > 0, x, 0.0), x.masked_fill(y > 1, 2.0)),
    "casts": lambda x, y: (x.bfloat16(), x.half(), x.double(), x.bool(), (x > 0).float(), (9 * x).int()),
    "low_precision": lambda x, y: (x.bfloat16() * 0.3, x.half() + y.half(), x.bfloat16() * y),
    "bits": lambda x, y: (x.view(torch.int32) & y.view(torch.int32), ~x.view(torch.int32), x.int() | y.int()),
    "creation": lambda x, y: (
        torch.zeros_like(x), torch.ones_like(x), torch.full_like(x, 3), x.clone(), x.new_zeros(2),
        torch.ones(3, device=x.device), torch.full((2,), 0.5, device=x.device),
        torch.scalar_tensor(2.0, device=x.device), torch.arange(5, device=x.device),
        x.clone().copy_(y[0]),
    ),
    "views": lambda x, y: (
        x.view(-1) + 1, x.t().reshape(3, 8) + 1, x[1] + 1, x[:, -1] + 1, x[1:3, ::2] + 1,
        x[None].squeeze(0) + 1, x[:1].expand(3, 6) + 1,
    ),
    "pieces": lambda x, y: (
        torch.stack(x.unbind(1)[::-1]), torch.cat(x.split(4, 1)[::-1], 1), torch.cat(x.split([1, 3])[::-1]),
        torch.stack([x, y], -1), torch.nn.functional.pad(x, (1, 2, 0, 3), value=5.0),
    ),
    "lookups": lambda x, y: (y[0][(x > 0).long()], torch.searchsorted(torch.arange(4.0, device=x.device), y)),
    "reductions": lambda x, y: (
        x.sum(), x.sum(0), x.sum(-1, keepdim=True), x.sum().sum(), x.mean(), x.mean(1),
        x.mean(0, dtype=torch.float32), x.max(), *x.max(1),
    ),
    "norms": lambda x, y: (
        torch.linalg.vector_norm(x), torch.linalg.vector_norm(x, 1, 0, keepdim=True),
        torch.linalg.vector_norm(x, float("inf")),
    ),
    "products": lambda x, y: (
        x @ y.t(), torch.addmm(x[0], x.t(), y), torch.addmm(x[:, :4], x, y.t(), beta=0.5, alpha=2),
        torch.bmm(x.view(2, 2, 6), y.view(2, 6, 2)),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_equals_eager(name, device, engine):
    x, y = randn(device, 2)
    y = y.abs() + 0.5
    assert_close(lower(PROGRAMS[name])(x, y), PROGRAMS[name](x, y))
    assert [graph.runs for graph in engine.graphs] == [1]


def test_backward_equals_eager(device, engine):
    layers = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.ReLU(), torch.nn.Linear(5, 2)).to(device)
    (x,) = randn(device, 1)

    def loss(x):
        return (layers(x) ** 2).mean()

    actual, expected = (torch.autograd.grad(f(x), list(layers.parameters())) for f in (lower(loss), loss))
    assert_close(actual, expected)
    assert len(engine.graphs) == 2


def test_dynamic_shapes_share_a_graph(device, engine):
    def program(x):
        return (x.reshape(-1) * 2).sum()

    lowered = lower(program, dynamic=True)
    for shape in [(4, 6), (5, 3)]:
        (x,) = randn(device, 1, shape)
        assert_close(lowered(x), program(x))
    assert [graph.runs for graph in engine.graphs] == [2]


@pytest.mark.parametrize("view", [lambda x: x, torch.t, lambda x: x[:0]], ids=["dense", "strided", "empty"])
def test_mutation_is_written_back(view, device):
    p, g = map(view, randn(device, 2))
    expected = p - g
    lower(lambda p, g: p.sub_(g))(p, g)
    assert_close(p, expected)


@pytest.mark.stand_in
def test_meta_tensors_are_device_inputs(engine):
    def step(p, g, lr):
        p.sub_(g * lr)
        return p.sum(0)

    p, g = torch.empty(2**20, 2**20, device="meta"), torch.empty(2**20, 2**20, device="meta")
    total = lower(step)(p, g, torch.tensor(0.1))
    assert total.is_meta and total.shape == (2**20,)
    (graph,) = engine.graphs
    assert sorted(graph.input_placements) == ["device", "device", "host"]
    assert "ge.exec.outputReuseInputMemIndexes" in graph.options


def test_make_fx_graph_lowers_without_dynamo(device, engine):
    def step(p, g):
        p.copy_(p - g)
        return (g.sum(),)

    p, g = randn(device, 2)
    expected = p - g
    # torchair must be called inside the inputs' fake mode, or it starts a second one and mixes them.
    with FakeTensorMode() as mode:
        fakes = [mode.from_tensor(p), mode.from_tensor(g)]
        lowered = torchair.get_compiler()(make_fx(step)(*fakes), fakes)
    assert_close(lowered(p, g), (g.sum(),))
    assert_close(p, expected)
    assert engine.graphs[0].op_counts() == {"Sub": 1, "Cast": 1, "ReduceSum": 1}


def test_signal_handlers_are_not_torchairs():
    for number in (signal.SIGINT, signal.SIGTERM):
        assert "torchair" not in getattr(signal.getsignal(number), "__module__", "")


def adamw_step(p, m, v, g, hyper, maximize=False):
    for old, new in zip((p, m, v), reference_ops.adamw(p, m, v, *hyper, g, maximize), strict=True):
        old.copy_(new)


def momentum_step(p, buffer, g, lr, momentum, nesterov=False):
    new_p, new_buffer = reference_ops.momentum(p, buffer, lr, g, momentum, nesterov)
    p.copy_(new_p)
    buffer.copy_(new_buffer)


def distance_from_torch(p, step, optimizer_class, **options):
    reference = p.cpu().clone()
    optimizer = optimizer_class([reference], **options)
    for t in range(1, 11):
        reference.grad = torch.randn_like(reference)
        step(reference.grad.to(p.device), t)
        optimizer.step()
    return (p.cpu() - reference).abs().max().item()


def adamw_error(device, exponent, maximize=False):
    (p,) = randn(device, 1)
    m, v, lowered = torch.zeros_like(p), torch.zeros_like(p), lower(adamw_step)

    def step(g, t):
        hyper = scalars(device, 0.9 ** exponent(t), 0.999 ** exponent(t), 0.01, 0.1, 0.9, 0.999, 1e-3)
        lowered(p, m, v, g, hyper, maximize)

    options = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-3, "maximize": maximize}
    return distance_from_torch(p, step, torch.optim.AdamW, **options)


def momentum_error(device, nesterov, reference_nesterov):
    (p,) = randn(device, 1)
    buffer, lowered = torch.zeros_like(p), lower(momentum_step)

    def step(g, t):
        lowered(p, buffer, g, *scalars(device, 0.01, 0.9), nesterov)

    return distance_from_torch(p, step, torch.optim.SGD, lr=0.01, momentum=0.9, nesterov=reference_nesterov)


@pytest.mark.parametrize("maximize", [False, True])
def test_apply_adam_w_matches_torch(maximize, device, engine):
    assert adamw_error(device, lambda t: t - 1, maximize) < 2e-6
    (graph,) = engine.graphs
    assert graph.op_counts() == {"ApplyAdamW": 1}
    assert graph.runs == 10
    assert unordered_readers(graph) == lost_writes(graph) == []


def test_wrong_beta_power_is_caught(device):
    assert adamw_error(device, lambda t: t) > 1e-3


@pytest.mark.parametrize("nesterov", [False, True])
def test_apply_momentum_d_matches_torch(nesterov, device, engine):
    assert momentum_error(device, nesterov, nesterov) < 2e-6
    (graph,) = engine.graphs
    assert graph.op_counts() == {"ApplyMomentumD": 1}
    assert unordered_readers(graph) == lost_writes(graph) == []


def test_wrong_momentum_variant_is_caught(device):
    assert momentum_error(device, nesterov=True, reference_nesterov=False) > 1e-3


@pytest.mark.stand_in
@pytest.mark.parametrize("protected", [False, True])
def test_fused_op_overwrites_whatever_it_is_given(protected):
    def step(p, buffer, g, lr, momentum):
        var = reference_ops.copy_after(p, []) if protected else p.view(-1).view(4, 6)
        return reference_ops.momentum(var, buffer, lr, g, momentum, False)

    p, buffer, g = randn("cpu", 3)
    old_p = p.clone()
    new_p, new_buffer = lower(step)(p, buffer, g, *scalars("cpu", 0.1, 0.9))
    assert torch.equal(p, old_p if protected else new_p)
    assert torch.equal(buffer, new_buffer)


@pytest.mark.stand_in
def test_assign_overwrites_its_target():
    # torchair removes each Assign that it makes for an input, but not one made for an alias.
    def program(p, g):
        return reference_ops.binary(reference_ops.alias_after(p, []), g, "Assign", ["ref", "value", "ref"])

    p, g = randn("cpu", 2)
    lower(program)(p, g)
    assert torch.equal(p, g)


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g, lr: (g.bfloat16(), lr), "mixed dtypes"),
        (lambda g, lr: (g, lr.double()), "mixed dtypes"),
        (lambda g, lr: (g, lr.repeat(2)), "one-element"),
        (lambda g, lr: (g[:1], lr), "mismatched shapes"),
    ],
    ids=["bf16 gradient", "fp64 scalar", "long scalar", "broadcast gradient"],
)
@pytest.mark.parametrize("op_type", ["ApplyAdamW", "ApplyMomentumD"])
def test_fused_ops_refuse_what_cann_refuses(op_type, change, message):
    p, m, v, g = randn("cpu", 4)
    lr, *hyper = scalars("cpu", *[0.5] * 7)
    g, lr = change(g, lr)
    with pytest.raises(GraphError, match=f"{op_type}.*{message}"):
        if op_type == "ApplyAdamW":
            lower(adamw_step)(p, m, v, g, [*hyper[:2], lr, *hyper[2:]])
        else:
            lower(momentum_step)(p, m, g, lr, hyper[0])


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("op_type", "names", "dtype", "message"),
    [
        ("Add", ["x1", "x2", "y"], torch.float16, "mixed dtypes"),
        ("Sub", ["x2", "x1", "y"], torch.float32, "its prototype has"),
        ("Atan2", ["x1", "x2", "y"], torch.float32, "has no op Atan2"),
    ],
)
def test_bad_nodes_are_refused(op_type, names, dtype, message):
    x, y = randn("cpu", 2)
    with pytest.raises(GraphError, match=message):
        lower(lambda x, y: reference_ops.binary(x, y, op_type, names))(x, y.to(dtype))


def clean_update(p, other, g):
    p -= g
    other.copy_(p * 2)


def reader_feeds_the_writer(p, other, g):
    p -= g * p.sum()


def old_value_is_saved(p, other, g):
    other.copy_(p)
    p -= g


def old_value_is_read_through_a_view(p, other, g):
    total = p.view(-1).sum()
    p -= g
    return total


def old_value_is_read_after_the_writer(p, other, g):
    new = p - g
    other.copy_(new.maximum(p))
    p.copy_(new)


def old_value_is_read_beside_a_fused_op(p, other, g):
    total = p.sum()
    momentum_step(p, other, g, g.mean(), g.max())
    return total


def writer_waits_through_an_operand(p, other, g):
    total = p.sum()
    p -= reference_ops.alias_after(g, [total])
    return total


def result_is_copied_after_the_reader(p, other, g):
    total = p.sum()
    p.copy_(reference_ops.copy_after(p - g, [total]))
    return total


def only_an_alias_of_the_result_waits(p, other, g):
    total = p.sum()
    p.copy_(reference_ops.alias_after(p - g, [total]))
    return total


def old_value_is_saved_before_the_writer(p, other, g):
    saved = reference_ops.copy_after(p, [])
    other.copy_(saved)
    p -= reference_ops.alias_after(g, [saved])


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (clean_update, []),
        (reader_feeds_the_writer, []),
        (writer_waits_through_an_operand, []),
        (result_is_copied_after_the_reader, []),
        (old_value_is_saved_before_the_writer, []),
        (old_value_is_saved, [("Sub", "NetOutput")]),
        (old_value_is_read_through_a_view, [("Sub", "Cast")]),
        (old_value_is_read_after_the_writer, [("Sub", "Maximum")]),
        (old_value_is_read_beside_a_fused_op, [("ApplyMomentumD", "Cast")]),
        (only_an_alias_of_the_result_waits, [("Sub", "Cast")]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_unordered_readers(program, expected, device, engine):
    lower(program)(*randn(device, 3))
    (graph,) = engine.graphs
    found = [(hazard.writer.type, hazard.reader.type) for hazard in unordered_readers(graph)]
    assert found == expected, str(graph)


def test_one_value_copied_into_two_inputs_is_a_lost_write(device, engine):
    def program(a, b):
        total = a + b
        a.copy_(total)
        b.copy_(total)

    a, b = randn(device, 2)
    lower(program)(a, b)
    assert len(lost_writes(engine.graphs[0])) == 1
    assert not torch.equal(a, b)
