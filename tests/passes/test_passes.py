"""Each pass three ways: the graph changed as meant, the numbers did not, and a near miss was left alone."""

import pytest
import torch

from compiled_optim import passes
from compiled_optim.ir.whole_ops import block_max, reconciled
from tests.support.graphs import applied, applied_by_dynamo, ops, scalar, tensors


def test_canonicalise_spells_out_ops_and_casts():
    def step(p, g, s):
        p.addcmul_(g, g, value=0.5).mul_(s)

    gm, matches = applied(passes.canonicalise, step, [*tensors(2, dtype=torch.bfloat16), scalar(0.3)])
    assert matches == 2
    assert set(ops(gm)) == {"_to_copy", "scalar_tensor", "mul", "add", "copy_"} and ops(gm)[-1] == "copy_"
    assert {node.meta["val"].dtype for node in gm.graph.nodes if "mul" in node.name} == {torch.float32}


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: [a.div(b, rounding_mode="floor")],
        lambda a, b: [a + b[:, :1]],
        lambda a, b: [a.long() * 3],
        lambda a, b: [a.max(0).values],
    ],
    ids=["rounding mode", "broadcast", "integers", "reduction"],
)
def test_canonicalise_leaves_other_ops(function):
    assert applied(passes.canonicalise, function, tensors(2, (3, 3)))[1] == 0


def test_canonicalise_keeps_a_copy_that_must_outlive_a_write():
    def swap(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)

    assert ops(applied(passes.canonicalise, swap, tensors(2))[0]) == ["copy", "copy", "copy_", "copy_"]


@pytest.mark.parametrize(
    ("apply", "test"), [(passes.expand_reconciled, "le"), (passes.reconcile_by_cast, "eq")]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_both_spellings_of_reconciled_keep_the_same_masters(apply, test, dtype):
    master = torch.randn(4096) * torch.logspace(-9, 3, 4096)
    weight = master.to(dtype)
    weight[::2] = torch.tensor([0, 0.375, torch.inf, -1e-6]).repeat(512)
    gm, matches = applied(apply, lambda a, b: [reconciled.op(a, b)], [master, weight])
    assert matches == 1 and test in ops(gm) and "reconciled" not in ops(gm)
    (found,) = gm(master, weight)
    assert torch.equal(found[1::2], master[1::2]) and torch.equal(found.to(dtype), weight)
    assert applied(apply, lambda a: [block_max.op(a.abs())], [master])[1] == 0


def test_hoist_scalars():
    def step(p, lr, decay):
        p.mul_(1 - lr * decay)

    inputs = [*tensors(1), scalar(0.1), scalar(0.5)]
    gm, matches = applied(passes.hoist_scalars, step, inputs, before=[passes.canonicalise])
    assert ops(gm) == ["prologue", "getitem", "mul", "copy_"]
    assert matches == len(ops(gm.prologue)) == 4


def test_hoist_leaves_scalars_that_come_from_tensors_or_are_overwritten():
    def step(p, count):
        count.add_(1)
        p.mul_(p.sum() * 2).div_(count * 3)

    assert applied(passes.hoist_scalars, step, [*tensors(1), scalar(1.0)])[1] == 0


def test_fuse_groups_equal_chains_of_any_shape():
    def step(a, x, b, y, c, s):
        for p, g in ((a, x), (b, y)):
            p.mul_(1 - s).add_(g.sign(), alpha=-0.1)
        c.neg_()

    gm, matches = applied(passes.fuse_elementwise, step, [*tensors(2), *tensors(3, (2, 5)), scalar(0.1)])
    assert matches == 3 and [name for name in ops(gm) if name.startswith("fused")] == ["fused_0", "fused_1"]
    assert [len(node.args[1]) for node in gm.graph.find_nodes(op="call_module")] == [2, 1]
    assert not {"mul_", "sign", "add_", "neg_"} & set(ops(gm))


def test_fuse_leaves_an_intermediate_that_is_read_elsewhere():
    def step(p, g):
        update = g.sign()
        p.sub_(update)
        return [update.sum()]

    gm, _ = applied(passes.fuse_elementwise, step, tensors(2))
    assert ops(gm) == ["sign", "sum", "fused_0"]


NOT_FUSED = {
    "read later": lambda p, g, s: [p.add_(g).norm()],
    "operand overwritten later": lambda p, g, s: [p.add_(g), g.cumsum_(0)],
    "scalar overwritten later": lambda p, g, s: [p.mul_(s), s.add_(1)],
    "overlapping views": lambda p, g, s: [p[:4].mul_(2), p[2:].add_(1)],
    "only a temporary is written": lambda p, g, s: [p.cumsum(0).add_(g)],
}


@pytest.mark.parametrize("case", NOT_FUSED)
def test_fuse_respects_order_and_aliasing(case):
    assert applied(passes.fuse_elementwise, NOT_FUSED[case], [*tensors(2), scalar(0.5)])[1] == 0


def test_fuse_leaves_what_autograd_records():
    def step(p, w):
        p.add_(w)

    inputs = [*tensors(1), torch.ones(6, requires_grad=True)]
    assert applied_by_dynamo([passes.fuse_elementwise], step, inputs)[1] == 0


def foreach_step(a, b, x, y):
    roots = torch._foreach_sqrt([x, y])
    torch._foreach_addcdiv_([a, b], [x, y], roots, [0.1, 0.2])
    torch._foreach_maximum_([a, b], 0.5)


def test_unroll_foreach_at_both_levels():
    for gm, matches in (
        applied(passes.unroll_foreach, foreach_step, tensors(4)),
        applied_by_dynamo([passes.unroll_foreach], foreach_step, tensors(4)),
    ):
        assert matches == 3
        assert ops(gm) == ["sqrt", "sqrt", "addcdiv_", "addcdiv_", "clamp_min_", "clamp_min_"]


def test_unroll_leaves_norms_and_step_counts():
    def step(a, count):
        torch._foreach_add_([count], 1)
        return torch._foreach_norm([a])

    assert applied(passes.unroll_foreach, step, [*tensors(1), scalar(0.0)])[1] == 0


def test_allocate_outputs_lets_new_state_join_the_chain():
    def first_step(p, g):
        buffer = g + 0.1 * p
        p.sub_(buffer)
        return [buffer]

    gm, _ = applied(passes.fuse_elementwise, first_step, tensors(2), before=[passes.allocate_outputs])
    assert ops(gm) == ["empty_strided", "fused_0"]


@pytest.mark.parametrize(
    "function",
    [
        lambda p, g: [g + 1],
        lambda p, g: [b := g + 1, p.sub_(b), b.view(2, 3)],
        lambda p, g: [b := g + 1, p.sub_(b).sum()],
    ],
    ids=["feeds no write", "has a view", "no chain"],
)
def test_allocate_outputs_leaves_other_results(function):
    gm, matches = applied(passes.allocate_outputs, function, tensors(2))
    assert matches == 0 and "empty_strided" not in ops(gm)


def test_lift_host_scalars():
    def step(p, g, count, lr):
        count += 1
        p.add_(g / (1 - 0.9**count), alpha=-lr)

    calls = [[*tensors(2), torch.tensor(2.0), lr] for lr in (0.1, 0.2, 0.3)]
    gm, _ = applied_by_dynamo([passes.lift_host_scalars], step, *calls)
    assert {"iadd", "pow", "item", "neg"} <= set(ops(gm.host))
    # Older releases of Dynamo write `add_(x, alpha=a)` as `add_(x * a)`.
    left = [op for op in ops(gm) if op not in ("getitem", "add_")]
    assert left == ["host", "truediv", "elementwise_with_tensor_scalars"]


def test_lift_leaves_a_float_that_another_op_needs_and_a_scalar_in_use():
    def step(x, count, slope):
        y = torch.nn.functional.leaky_relu(x * count, slope)
        count += 1
        return [y]

    calls = [[tensors(1)[0] - 0.5, torch.tensor(2.0), slope] for slope in (0.1, 0.2)]
    assert applied_by_dynamo([passes.lift_host_scalars], step, *calls)[1] == 0


def traced_adam_step(p, m, v, lr, correction, other):
    p.addcdiv_(m, v.sqrt() / (correction * lr) + 1e-8 / other)


def test_cancel_step_size():
    def step(p, m, v, lr, correction):
        traced_adam_step(p, m, v, lr, correction, lr)

    gm, matches = applied(
        passes.cancel_step_size, step, [*tensors(3), scalar(0.1), scalar(0.5)], [passes.canonicalise]
    )
    p = torch.ones(6)
    gm(p, torch.zeros(6), torch.zeros(6), scalar(0.0), scalar(0.5))
    assert matches == 1 and p.tolist() == [1] * 6


def test_cancel_step_size_needs_the_same_factor_twice():
    inputs = [*tensors(3), scalar(0.1), scalar(0.5), scalar(0.2)]
    assert applied(passes.cancel_step_size, traced_adam_step, inputs, [passes.canonicalise])[1] == 0


def test_separate_writes():
    def step(a, b, g, shared):
        value = a + g
        a.copy_(value)
        b.copy_(value if shared else value * 2)

    for shared in (True, False):
        gm, matches = applied(passes.separate_writes, lambda *t, s=shared: step(*t, s), tensors(3))
        assert matches == ops(gm).count("copy_after") == shared


def test_order_writes():
    def step(p, g, beside):
        other = (p if beside else g).sum()
        p.copy_(p - g)
        return [other]

    for beside in (True, False):
        gm, matches = applied(passes.order_writes, lambda *t, b=beside: step(*t, b), tensors(2))
        assert matches == beside
        waits = [node.args[1] for node in gm.graph.nodes if "copy_after" in node.name]
        assert [[node.name for node in earlier] for earlier in waits] == [["sum_1"]] * beside


def test_decompose_for_torchair():
    gm, matches = applied(passes.decompose_for_torchair, lambda a, b, w: [a.lerp(b, w).amin()], tensors(3))
    assert matches == 2 and not {"lerp", "amin"} & set(ops(gm))
    assert applied(passes.decompose_for_torchair, lambda a, b: [a.lerp(b, 0.1)], tensors(2))[1] == 0


def test_reports_and_dumps(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPILED_OPTIM_DUMP_DIR", str(tmp_path))
    applied(passes.fuse_elementwise, lambda p: [p.mul_(2)][1:], tensors(1), before=[passes.canonicalise])
    dumps = {path.name: path.read_text() for path in tmp_path.glob("*/*")}
    assert sorted(dumps) == ["0-input.txt", "1-canonicalise.txt", "2-fuse_elementwise.txt"]
    assert ["fused_0" in dumps[name] for name in sorted(dumps)] == [False, False, True]
