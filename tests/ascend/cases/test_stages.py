"""Rules with reductions through torchair."""

import warnings

import pytest
import torch

import compiled_optim as co
from compiled_optim.targets.ascend import target as ascend
from tests.ascend.cases.checks import assert_safe, counts
from tests.support.slow import slowly
from tests.support.staged import STAGED, assert_like_the_rule, run, staged
from tests.support.twins import assert_unchanged, parameters, snapshot, train
from tests.support.wider_rules import PlainSteps, make

SHAPES = [(6, 8)] * 3


@pytest.mark.parametrize("case", STAGED)
def test_one_graph_call_for_all_stages_and_shapes(case, device, engine):
    shapes = [(6, 8), (5, 3), (2, 7), *[(5,), (2, 3, 3)] * ("muon" not in case)]
    optimizer = co.compile_step(staged(case, shapes, device), "ascend", strict=True)
    assert_like_the_rule(case, run(optimizer), shapes)
    before = len(engine.runs)
    optimizer.step()
    assert len(engine.runs) - before == 1
    assert_safe(engine.runs[before:])


@pytest.mark.stand_in
def test_kernels_that_do_not_compile_together_take_a_graph_each(device, engine, monkeypatch):
    compile_graph, shapes = ascend._compile, [(3, 9), (11,)]
    monkeypatch.setattr(
        ascend, "_compile", lambda pieces, *rest: compile_graph(pieces, *rest) if len(pieces) == 1 else 1 / 0
    )
    optimizer = co.compile_step(staged("adafactor", shapes, device), "ascend", strict=True)
    assert_like_the_rule("adafactor", run(optimizer), shapes)
    before = len(engine.runs)
    optimizer.step()
    assert len(engine.runs) - before == 2


def run_whole_graph(case, device, **options):
    optimizer = co.compile_step(staged(case, SHAPES[:1], device, **options), "ascend", strict=True)
    (param,) = optimizer.param_groups[0]["params"]
    train = co.compile_train_step(lambda grad: (param * grad).sum(), optimizer)

    def step():
        grad, param.grad = param.grad, None
        train(grad)

    return run(optimizer, step)


@pytest.mark.parametrize("case", ["lamb", "adafactor", slowly("muon"), "normuon", "lars_int8"])
def test_in_the_whole_training_graph(case, device, engine, multiply_in):
    multiply_in(torch.float32)
    assert_like_the_rule(case, run_whole_graph(case, device), SHAPES[:1])
    assert len(set(engine.runs[-3:])) == 1


@pytest.mark.parametrize(("case", "split"), [slowly("muon", 3), ("normuon", [4, 2])])
def test_blocks_of_rows_in_the_whole_training_graph(case, split, device, engine, multiply_in):
    multiply_in(torch.float32)
    options = {"split": split, "ns_coefficients": "polar_express", "ns_steps": 2}
    found, expected = run_whole_graph(case, device, **options), run(staged(case, SHAPES[:1], **options))
    torch.testing.assert_close(found, expected, check_device=False)
    assert len(set(engine.runs[-3:])) == 1


@pytest.mark.parametrize("dtype", [slowly(torch.float16), torch.bfloat16], ids=str)
def test_muon_multiplies_in_16_bits_in_the_whole_training_graph(dtype, device, engine, multiply_in):
    def eager_weights(product):
        multiply_in(product)
        return run(co.compile_step(staged("muon", SHAPES[:1]), "eager"))[0][0]

    exact, eager = eager_weights(torch.float64), eager_weights(dtype)
    found = run_whole_graph("muon", device)[0][0].cpu()
    assert len(set(engine.runs[-3:])) == 1
    # GE rounds a product before it adds to it, and so rounds twice where eager rounds once.
    assert 0 < (found - exact).norm() < 2 * (eager - exact).norm()


def test_the_whole_training_graph_does_not_step_the_averages(device, engine):
    param = torch.ones(4, device=device, requires_grad=True)
    optimizer = co.compile_step(co.SGD([param], lr=1.0, ema_decay=0.5), "ascend", strict=True)
    (train := co.compile_train_step(lambda: param.sum(), optimizer))()
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="inside ema_weights"), optimizer.ema_weights():
        train()
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize(("name", "options"), [("AdamW", {"state_dtype": "int8"}), ("RowMax", {})], ids=str)
def test_maxima_look_for_no_indices(name, options, device, engine):
    class RowMaxRule(co.Rule):
        def update(self, param, grad, *, lr):
            return (param - lr * grad / grad.abs().amax(-1, keepdim=True),)

    class RowMax(co.RuleOptimizer):
        rule = RowMaxRule

    runs = []
    for target in ("ascend", "eager"):
        torch.manual_seed(0)
        params = parameters(SHAPES[:1], device=device)
        optimizer = co.AdamW(params, **options) if name == "AdamW" else RowMax(params, {"lr": 0.1})
        runs.append(snapshot(train(co.compile_step(optimizer, target, strict=True), range(1)))[0])
    torch.testing.assert_close(*runs)
    assert counts(engine.runs)["ReduceMax"] and not counts(engine.runs)["ArgMaxWithValue"]


@pytest.mark.parametrize("is_in_train_step", [slowly(False), True])
def test_totals_and_state_for_a_group(is_in_train_step, device):
    params = parameters([(6, 8), (5,)], device=device)
    plain = PlainSteps(make("group", [param.detach().cpu().clone() for param in params]))
    optimizer = co.compile_step(make("group", params), "ascend")
    train_step = co.compile_train_step(lambda: sum((param * param).sum() for param in params) / 2, optimizer)
    for _ in range(3):
        for param in (*params, *(group["params"][0] for group in plain.optimizer.param_groups)):
            param.grad = param.detach().clone()
        plain.step()
        if is_in_train_step:
            optimizer.zero_grad()
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*has a total or state for a group")
                train_step()
        else:
            optimizer.step()
    expected = [group["params"][0] for group in plain.optimizer.param_groups]
    torch.testing.assert_close(params, expected, check_device=False)
