"""Stages serve all shapes at once, and the native checks serve them."""

from unittest import mock

import pytest
import torch

import compiled_optim as co
from compiled_optim.passes.kernel import split_stages
from compiled_optim.rules import newton_schulz
from compiled_optim.step import native_scan, stages
from compiled_optim.step.prepare import Planner
from compiled_optim.targets.base import TargetError
from compiled_optim.targets.cpu import target as cpu
from compiled_optim.targets.cpu.stage import StageProgram
from tests.support.configurations import FORMATS
from tests.support.random_rules import optimizer_of
from tests.support.slow import slow_if
from tests.support.staged import assert_like_the_rule, run, staged
from tests.support.torch_ops import TorchOps
from tests.support.twins import assert_unchanged, give_gradients, parameters, snapshot, train

CASES = {
    "lamb": lambda params: co.Lamb(params, weight_decay=0.1),
    "cautious": lambda params: co.AdamW(params, cautious=True),
    "norms": lambda params: co.AdamW(params, track_norms=True),
    "adafactor": co.Adafactor,
}


def shapes_up_to(first, last):
    return [shape for n in range(first, last) for shape in ((n,), (n, 7), (2, n, 3, 3))]


@pytest.mark.parametrize("case", CASES)
def test_a_hundred_shapes_take_one_call_and_new_ones_no_trace(case, monkeypatch):
    optimizer = train(co.compile_step(CASES[case](parameters(shapes_up_to(1, 2))), strict=True), range(1))
    compilations = co.explain(optimizer).compilations
    monkeypatch.setattr(split_stages, "trace", lambda *_: pytest.fail("traced again"))
    optimizer.param_groups[0]["params"] += parameters(shapes_up_to(2, 35))
    train(optimizer, range(1))
    monkeypatch.setattr(Planner, "prepare", lambda *_: pytest.fail("declined"))
    with (
        mock.patch.object(StageProgram, "run", autospec=True, side_effect=StageProgram.run) as calls,
        TorchOps() as ops,
    ):
        optimizer.step()
    # The native checks make a bucket for each count. Adafactor has vectors, matrices and stacks.
    assert calls.call_count == 2 * (3 if case == "adafactor" else 1)
    assert ops.names == [] and co.explain(optimizer).compilations == compilations


@pytest.mark.parametrize(("batch", "waves"), [(1000, 1), (100, 3)])
def test_shapes_with_products_share_their_launches_up_to_a_batch(batch, waves, monkeypatch):
    monkeypatch.setattr(stages, "CPU_BATCH_ELEMENTS", batch)
    shapes = [(10, 10), (5, 5), (10, 10), (4, 5), (5, 5), (5, 4)]
    optimizer = co.compile_step(staged("muon", shapes), strict=True)
    assert_like_the_rule("muon", run(optimizer), shapes)
    with mock.patch.object(StageProgram, "run", autospec=True, side_effect=StageProgram.run) as calls:
        optimizer.step()
    assert calls.call_count == 2 * waves


@pytest.mark.parametrize("case", ["lamb", slow_if(True, "adafactor")])
def test_inductor_compiles_nothing_for_a_new_shape(case):
    for shapes in ([(40, 70), (2, 3, 5), (9,)], [(3, 1), (1, 7), (33, 2), (1,), (4, 1, 3), (3, 2, 2, 1)]):
        optimizer = co.compile_step(staged(case, shapes), "inductor", strict=True)
        assert_like_the_rule(case, run(optimizer), shapes)
    assert co.explain(optimizer).compilations == 0


@pytest.mark.parametrize("form", [slow_if(form not in ("master", "6_bytes"), form) for form in FORMATS])
def test_stages_store_the_bits_that_one_kernel_does(form):
    """Tracking norms gives AdamW stages, and changes nothing else."""
    (dtype, options), runs = FORMATS[form], []
    for tracks in (False, True):
        torch.manual_seed(0)
        params = parameters([(40, 70), (33,), ()], dtype)
        optimizer = co.compile_step(co.AdamW(params, track_norms=tracks, **options), strict=True)
        weights, state = snapshot(train(optimizer, range(3)))
        runs.append([weights, [{k: v for k, v in own.items() if "norm" not in k} for own in state.values()]])
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_a_size_that_is_only_a_factor_compiles_once():
    cls, counts = optimizer_of(lambda g: g * g.numel() ** -0.5 / g.norm()), []
    for shapes in ([(3, 4)], [(5, 6), (7,), (2, 3, 4)]):
        give_gradients(params := parameters(shapes))
        expected = [p.detach() - p.grad * p.numel() ** -0.5 / p.grad.norm() for p in params]
        (optimizer := co.compile_step(cls(params, {"lr": 1.0}), strict=True)).step()
        torch.testing.assert_close(params, expected)
        counts.append(co.explain(optimizer).compilations)
    assert counts[1] == 0


@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
def test_the_native_checks_give_the_bits_of_pythons(name, monkeypatch):
    """Stochastic rounding shows whether parameters keep their places when sorted by their choices."""

    def steps(left_out):
        torch.manual_seed(0)
        shapes = [(40, 9), (33,), (6, 40), (), (50,)] if name == "Adafactor" else [(40, 9), (6, 40), (40, 9)]
        params = parameters(shapes * 2, torch.bfloat16)
        groups = [{"params": params[:3]}, {"params": params[3:]}]
        optimizer = co.compile_step(getattr(co, name)(groups, stochastic_rounding=True), strict=True)
        train(optimizer, range(1))
        with monkeypatch.context() as patch:
            patch.setattr(*left_out)
            return snapshot(train(optimizer, range(1, 4)))

    in_python = steps((native_scan.NativeScan, "prepare", lambda *_: None))
    torch.testing.assert_close(
        steps((Planner, "prepare", lambda *_: pytest.fail("declined"))), in_python, rtol=0, atol=0
    )


@pytest.mark.parametrize(("key", "shape"), [("row_var", (1, 5)), ("col_var", (1, 4)), ("row_var", (5,))])
def test_small_state_of_another_shape_is_refused(key, shape):
    optimizer = train(co.compile_step(co.Adafactor(params := parameters([(5, 5)])), strict=True), range(3))
    optimizer.state[params[0]][key] = torch.ones(shape)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=f"state '{key}' has shape"):
        optimizer.step()
    assert_unchanged(optimizer, before)


def test_a_weight_that_changes_its_layout_is_noticed():
    optimizer = co.compile_step(staged("muon", shapes := [(6, 4, 3, 3)]), strict=True)
    (param,) = optimizer.param_groups[0]["params"]

    def step():
        if optimizer.state:
            for tensor in (param, param.grad, optimizer.state[param]["momentum_buffer"]):
                tensor.data = tensor.data.contiguous(memory_format=torch.channels_last)
        optimizer.step()
        param.data = param.data.contiguous()

    assert_like_the_rule("muon", run(optimizer, step), shapes)


def test_the_largest_products_come_before_any_write(monkeypatch):
    def iterate(stack, *options):
        if stack.shape[-1] == 64:
            raise torch.OutOfMemoryError("made to fail")
        return real(stack, *options)

    bias, *matrices = parameters([(8,), (4, 4), (8, 64)])
    optimizer = train(co.Muon([{"params": [bias], "algorithm": "adamw"}, {"params": matrices}]), range(1))
    before, real = snapshot(optimizer), newton_schulz._iterate
    monkeypatch.setattr(newton_schulz, "_iterate", iterate)
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_later_failure_leaves_each_parameter_whole(steps_before, is_transposed, monkeypatch):
    def iterate(stack, *options):
        if stack.shape[-1] == 4:
            raise torch.OutOfMemoryError("made to fail")
        return real(stack, *options)

    def build():
        torch.manual_seed(0)
        bias, small, large = parameters([(8,), (4, 4), (8, 64)], torch.bfloat16)
        large.data = large.data.t().contiguous().t() if is_transposed else large.data
        groups = [{"params": [bias], "algorithm": "adamw"}, {"params": [small, large]}]
        # Stochastic rounding gives every parameter a count.
        optimizer = train(co.Muon(groups, stochastic_rounding=True, fused=True), range(steps_before))
        torch.manual_seed(9)
        give_gradients(params := [bias, small, large])
        return optimizer, params

    monkeypatch.setattr(stages, "CPU_BATCH_ELEMENTS", 8 * 64)
    (failed, params), (before, old), (after, new) = build(), build(), build()
    after.step()
    real = newton_schulz._iterate
    monkeypatch.setattr(newton_schulz, "_iterate", iterate)
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)made to fail.*counts: parameter 1 of group 1$"):
        failed.step()
    for param, twin, optimizer in zip(params, [*old[:2], new[2]], [before, before, after], strict=True):
        found, expected = failed.state.get(param, {}), optimizer.state.get(twin, {})
        torch.testing.assert_close((param, found), (twin, expected), rtol=0, atol=0)


def test_a_launch_that_has_fallen_back_still_runs_on_later_steps(monkeypatch):
    """The last launch is on the cpu target, so the native checks take the bucket, and keep no tensors."""
    prepare = cpu.CpuTarget.prepare

    def fail_for_the_first(target, bucket):
        if 0 not in bucket.key.writes:
            raise TargetError("made to fail")
        return prepare(target, bucket)

    monkeypatch.setattr(cpu.CpuTarget, "prepare", fail_for_the_first)
    with pytest.warns(co.FallbackWarning, match="made to fail"):
        found = run(co.compile_step(staged("muon")))
    assert_like_the_rule("muon", found)
