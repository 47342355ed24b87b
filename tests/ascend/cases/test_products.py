"""Matrix products inside the step's graph."""

import pytest
import torch

import compiled_optim as co
from compiled_optim.passes.ascend import decompose_for_torchair
from compiled_optim.step import stages
from compiled_optim.targets.ascend import target as ascend
from compiled_optim.targets.base import MismatchWarning
from tests.ascend.cases.checks import assert_safe, counts
from tests.support.slow import slow, slowly
from tests.support.staged import assert_like_the_rule, run, staged
from tests.support.twins import give_gradients, parameters, snapshot, train
from tests.support.wider_rules import PlainSteps, make


def next_step(optimizer, engine):
    before = len(engine.runs)
    optimizer.step()
    return engine.runs[before:]


@pytest.mark.stand_in
def test_batches_follow_each_other_in_one_graph_with_adamw(engine, monkeypatch):
    monkeypatch.setattr(stages, "CPU_BATCH_ELEMENTS", 2 * 48)
    runs = []
    for target in ("eager", "ascend"):
        torch.manual_seed(0)
        *matrices, vector = parameters([*[(6, 8)] * 3, (5,)])
        groups = [{"params": matrices[:1], "lr": 0.1}, {"params": matrices[1:]}]
        optimizer = co.Muon([*groups, {"params": [vector], "algorithm": "adamw"}], lr=0.05, ns_steps=1)
        runs.append(snapshot(train(co.compile_step(optimizer, target, strict=True), range(3))))
    torch.testing.assert_close(*runs)
    (graph,) = next_step(optimizer, engine)
    assert_safe([graph])
    assert counts([graph])["ApplyAdamW"] == 1 and "1 GE graph call" in str(co.explain(optimizer))
    # Three products for each of two batches, and no two of them can be under way at once.
    found = {node for node in graph.nodes if "MatMul" in node.type}
    assert sorted(len(node.ancestors() & found) for node in found) == list(range(6))


@pytest.mark.parametrize(
    ("case", "options", "dtype"),
    [
        ("normuon", {"split": [4, 2], "max_grad_norm": 0.5}, torch.float32),
        slowly("muon", {"state_dtype": "int8", "ema_decay": 0.5, "track_norms": True}, torch.float32),
        slowly("muon", {"stochastic_rounding": True}, torch.bfloat16),
        slowly("normuon", {"master_weights": True, "split": 2}, torch.bfloat16),
    ],
    ids=str,
)
def test_options(case, options, dtype, device, engine, multiply_in):
    multiply_in(torch.float32)
    runs = []
    for target in ("eager", "ascend"):
        torch.manual_seed(0)
        params = parameters([(6, 8)] * 2, dtype=dtype, device=device)
        optimizer = {"muon": co.Muon, "normuon": co.NorMuon}[case](params, lr=0.05, ns_steps=2, **options)
        runs.append(run(co.compile_step(optimizer, target, strict=True)))
    torch.testing.assert_close(*runs)
    (graph,) = next_step(optimizer, engine)
    assert_safe([graph])


@pytest.mark.parametrize("dtype", [torch.float16, slowly(torch.bfloat16)], ids=str)
def test_products_in_16_bits(dtype, device, engine, multiply_in):
    def weights(product, target, device="cpu"):
        multiply_in(product)
        optimizer = co.compile_step(staged("muon", [(24, 40)], device), target, strict=True)
        return run(optimizer)[0][0].cpu(), optimizer

    exact, eager = weights(torch.float64, "eager")[0], weights(dtype, "eager")[0]
    found, optimizer = weights(dtype, "ascend", device)
    assert len(next_step(optimizer, engine)) == 1
    # GE rounds a product before it adds to it, and so rounds twice where eager rounds once.
    assert 0 < (found - exact).norm() < 2 * (eager - exact).norm()


@pytest.mark.stand_in
def test_wrong_products_stay_outside_the_graph(engine, monkeypatch):
    def without_the_sum(added, left, right, **factors):
        return torch.bmm(left, right)

    monkeypatch.setitem(
        decompose_for_torchair._DECOMPOSITIONS, torch.ops.aten.baddbmm.default, without_the_sum
    )
    optimizer = co.compile_step(staged("muon", [(6, 8)]), "ascend")
    with pytest.warns(MismatchWarning, match="between two graphs"):
        assert_like_the_rule("muon", run(optimizer), [(6, 8)])
    assert len(next_step(optimizer, engine)) == 2


@slow
def test_state_of_its_own_shape_and_an_op_that_does_not_convert(device, engine):
    params = parameters([(4, 6), (4, 6)], device=device)
    plain = PlainSteps(make("periodic", [param.detach().cpu().clone() for param in params]))
    optimizer = co.compile_step(make("periodic", params), "ascend", strict=True)
    train(optimizer, range(7))
    expected = [group["params"][0] for group in plain.train(range(7)).optimizer.param_groups]
    torch.testing.assert_close(params, expected, check_device=False, rtol=1e-4, atol=1e-4)
    assert len(next_step(optimizer, engine)) == 1  # This step takes no inverse.


@slow
def test_a_new_set_of_gradients_joins_the_graph_once_it_is_steady(device, engine, multiply_in):
    multiply_in(torch.float32)
    runs, calls = [], []
    for target in ("eager", "ascend"):
        optimizer = co.compile_step(staged("muon", [(6, 8)] * 3, device), target, strict=True)
        params = optimizer.param_groups[0]["params"]
        for index in range(5):
            torch.manual_seed(index)
            give_gradients(params)
            params[0].grad = None if index else params[0].grad
            calls.append(len(next_step(optimizer, engine)))
        runs.append(snapshot(optimizer))
    torch.testing.assert_close(*runs)
    assert calls[-3] > 1 and calls[-1] == 1


@slow
@pytest.mark.stand_in
def test_gpt2s_matrices_take_one_call_and_no_scratch_copy(engine, monkeypatch):
    scratch, make_scratch = [], ascend._scratch
    monkeypatch.setattr(ascend, "_scratch", lambda *args: scratch.append(make_scratch(*args)) or scratch[-1])
    params = parameters([(768, 2304), (768, 768), (768, 3072), (3072, 768)] * 12, device="meta")
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer = co.compile_step(co.Muon(params), "ascend", strict=True)
    optimizer.step()
    (graph,) = next_step(optimizer, engine)
    assert_safe([graph])
    buffers = {tensor._base for rows in scratch for row in rows for tensor in row}
    assert sum(map(torch.Tensor.numel, buffers)) == 3 * 768 * 3072
