"""torchair's own backend, with and without our passes."""

import pytest
import torch
import torchair
from torch.optim.lr_scheduler import OneCycleLR

import compiled_optim as co
from tests.ascend.cases.checks import assert_safe, counts, one_step
from tests.ascend.ge.hazards import lost_writes, unordered_readers
from tests.support.configurations import COVERING, label
from tests.support.slow import slow_if
from tests.support.twins import Twins, parameters


def npu_compile(function, with_passes=True):
    config = torchair.CompilerConfig()
    if with_passes:
        co.install_ascend_passes(config)
    return torch.compile(function, backend=torchair.get_npu_backend(compiler_config=config), dynamic=False)


def scheduled(device, name="AdamW", count=3, **options):
    twins = Twins(name, parameters([(3, n + 2) for n in range(count)], device=device), target=None, **options)
    return twins.schedule(
        OneCycleLR, max_lr=0.05, total_steps=22, cycle_momentum=bool(options) or name != "SGD"
    )


@pytest.mark.parametrize(
    ("name", "options", "with_passes"),
    [
        slow_if(not (passes or case is COVERING[0]), *case, passes)
        for case in COVERING
        for passes in (False, True)
    ],
    ids=label,
)
def test_our_step_equals_eager_in_one_graph(name, options, with_passes, device, engine):
    twins = scheduled(device, name, **options)
    twins.run = npu_compile(twins.optimizer.step, with_passes)
    graph = one_step(engine, twins)[-1]  # A fused op's own check may come first.
    assert one_step(engine, twins.step(18)) == [graph]
    twins.check(tolerance=1e-5)
    assert_safe([graph])
    # Step counts stay on the host, outside the graph.
    assert len(graph.assigned_outputs) == 3 + sum(
        t.dim() > 0 for s in twins.optimizer.state.values() for t in s.values()
    )


@pytest.mark.parametrize(
    ("name", "options", "op"), [("AdamW", {}, "ApplyAdamW"), ("SGD", {"momentum": 0.9}, "ApplyMomentumD")]
)
def test_each_further_tensor_adds_one_node(name, options, op, device, engine):
    found = []
    for count in (2, 7):
        twins = scheduled(device, name, count, **options)
        twins.run = npu_compile(twins.optimizer.step)
        found.append(counts(one_step(engine, twins.step())))
    assert found[1] - found[0] == {op: 5}
    assert not found[1]["TensorMove"] and not found[1]["Assign"]


@pytest.mark.parametrize("with_passes", [False, True])
def test_step_inside_a_compiled_function(with_passes, device, engine):
    twins = Twins(params=parameters([(3, 4), (5,)], device=device), target=None)
    twins.run = npu_compile(lambda: twins.optimizer.step(), with_passes)
    runs = one_step(engine, twins.step(4))
    twins.check(tolerance=1e-5)
    assert counts(runs)["ApplyAdamW"] == 2 * with_passes
    assert_safe(runs)


def adam(p, m, v, g):
    m.lerp_(g, 0.1)
    v.mul_(0.99).add_(0.01 * g * g)
    p.sub_(0.1 * m / (v.sqrt() + 1e-3))


def keeps_old_weight(p, m, v, g):
    m.copy_(p)
    p.sub_(g)


def one_value_twice(p, m, v, g):
    p.add_(g)
    m.copy_(p)


def swaps(p, m, v, g):
    p_new, m_new = p + m, p * m
    p.copy_(p_new)
    m.copy_(m_new)


def reads_beside_the_write(p, m, v, g):
    product = p @ g.t()
    p.sub_(g)
    return product


def reads_old_after_new(p, m, v, g):
    new = p - g
    change = (new * p).sum()
    p.copy_(new)
    return change


def reads_beside_adam(p, m, v, g):
    product = p.t() @ m
    adam(p, m, v, g)
    return product


def adam_with_a_snapshot(p, m, v, g):
    old = p.clone()
    adam(p, m, v, g)
    g.copy_(old)


def adam_reporting_its_change(p, m, v, g):
    old = p.clone()
    adam(p, m, v, g)
    return (p - old).norm()


def run_both(program, device, with_passes=True):
    actual = [torch.rand(4, 4, device=device) + 0.1 for _ in range(4)]
    expected = [tensor.clone() for tensor in actual]
    return (npu_compile(program, with_passes)(*actual), actual), (program(*expected), expected)


@pytest.mark.parametrize(
    "program",
    [
        *(keeps_old_weight, one_value_twice, swaps, reads_beside_the_write, reads_old_after_new),
        *(reads_beside_adam, adam_with_a_snapshot, adam_reporting_its_change),
    ],
)
def test_hazards_are_removed(program, device, engine):
    run_both(program, device, with_passes=False)
    assert unordered_readers(engine.runs[-1]) or lost_writes(engine.runs[-1])
    torch._dynamo.reset()
    torch.testing.assert_close(*run_both(program, device))
    assert_safe(engine.runs[-1:])


def test_a_fused_op_waits_for_other_readers_without_copying_a_tensor(device, engine):
    run_both(reads_beside_adam, device)
    assert (counts(engine.runs[-1:])["ApplyAdamW"], counts(engine.runs[-1:])["TensorMove"]) == (1, 1)


LACKING = {
    "lerp": lambda a, b, c, d: torch.lerp(a, b, c[0]),
    "isnan": lambda a, b, c, d: (a - 0.5).sqrt().isnan(),
    "clamp_max": lambda a, b, c, d: a.clamp_max(0.5) + a.clamp_max(b) + a.clamp_min(c),
    "amax": lambda a, b, c, d: a.amax(0) + b.amin(-1, keepdim=True) + c.amax() + d.min(),
    "nan_to_num": lambda a, b, c, d: ((a - 0.5).sqrt() / b.floor()).nan_to_num(),
    "trunc": lambda a, b, c, d: (5 * (a - b)).trunc() + c.exp2(),
    "dot": lambda a, b, c, d: a[0].dot(b[1]),
    "foreach": lambda a, b, c, d: torch._foreach_neg(
        torch._foreach_mul(torch._foreach_sqrt([a, b]), c.sum())
    ),
}


@pytest.mark.parametrize("name", LACKING)
def test_ops_that_torchair_lacks(name, device):
    with pytest.raises(Exception, match=r"(?i)converter|not implemented|NotImplemented"):
        run_both(LACKING[name], device, with_passes=False)
    torch._dynamo.reset()
    torch.testing.assert_close(*run_both(LACKING[name], device))


def test_a_maximum_finds_indices_only_where_they_are_read(device, engine):
    def maxima(a, b, c, d):
        return a.max(-1).values, b.amax((0, 1), keepdim=True), c[0, 0].amax(), *d.max(0, keepdim=True)

    torch.testing.assert_close(*run_both(maxima, device), rtol=0, atol=0)
    assert [counts(engine.runs)[op] for op in ("ReduceMax", "ArgMaxWithValue")] == [3, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_factors_of_any_type_scale_any_dtype(dtype, device):
    def scaled(*tensors):
        # Small whole numbers, so that no order of rounding shows.
        a, b, c, _ = ((tensor * 3).floor().to(dtype)[None] for tensor in tensors)
        return (
            torch.baddbmm(a[..., :1], b, c.mT, beta=2, alpha=0.5),
            torch.baddbmm(a[..., :1] / 0, b, c.mT, beta=0),
            torch.sub(a, b, alpha=2) + torch.add(a, c, alpha=0.5),
        )

    torch.testing.assert_close(*run_both(scaled, device), rtol=0, atol=0)


def test_an_op_that_nothing_covers_is_refused_by_name(device):
    with pytest.raises(Exception, match="igamma"):
        run_both(lambda a, b, c, d: a.copy_(torch.igamma(b, c)), device)
