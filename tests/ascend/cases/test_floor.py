"""What a step costs on Ascend, in counts: graph calls, fp64 ops, bytes and memory."""

import math
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import compiled_optim as co
from bench.shared.parameter_sets import PARAMETER_SETS
from compiled_optim import doctor
from compiled_optim.frontends import capture
from compiled_optim.measure import routes
from compiled_optim.targets import trial
from compiled_optim.targets.ascend import fused_op
from compiled_optim.targets.ascend import target as ascend
from compiled_optim.targets.base import MismatchWarning
from compiled_optim.targets.coefficients import coefficient_table
from tests.ascend.cases.checks import counts
from tests.ascend.ge.ops import OPS
from tests.support.configurations import EVERY_RULE, build, label
from tests.support.slow import slowly
from tests.support.twins import give_gradients, parameters, snapshot, train

BLOCK_7B = [*[(4096, 4096)] * 4, *[(11008, 4096)] * 2, (4096, 11008), (4096,), (4096,)]
MODELS = {"gpt2": PARAMETER_SETS["gpt2"], "llama_7b": [(32000, 4096), *BLOCK_7B * 32, (4096,), (32000, 4096)]}


class DeviceOps(TorchDispatchMode):
    """Each torch op on meta tensors that is not a view, with its tensors."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor) and t.is_meta]
        if tensors and not function.is_view:
            self.ops.append((function, tensors))
        return result


def on_meta(shapes, dtype=torch.float32, max_grad_norm=None, **options):
    give_gradients(params := parameters(shapes, dtype, "meta"))
    return co.compile_step(co.AdamW(params, **options), "ascend", max_grad_norm, strict=True)


@pytest.mark.stand_in
@pytest.mark.parametrize("model", ["gpt2", slowly("llama_7b")])
def test_one_graph_call_without_a_scratch_copy_of_the_model(model, engine, monkeypatch):
    scratch, make = [], ascend._scratch
    monkeypatch.setattr(ascend, "_scratch", lambda *args: scratch.append(make(*args)) or scratch[-1])
    optimizer = on_meta(MODELS[model])
    optimizer.step()
    before = len(engine.runs)
    optimizer.step()
    (graph,) = engine.runs[before:]
    assert counts([graph]) == {"ApplyAdamW": len(MODELS[model]), "Unpack": 1}
    assert set(graph.input_placements) == {"device"} and "ge.exec.outputReuseInputMemIndexes" in graph.options
    buffers = {tensor._base for tensor in tree_leaves(scratch)}
    assert sum(map(torch.Tensor.numel, buffers)) == 4 * max(map(math.prod, MODELS[model]))
    assert "route: 1 GE graph call" in str(co.explain(optimizer))


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"max_grad_norm": 1.0}),
        (torch.float32, {"capturable": True}),
        (torch.float32, {"capturable": True, "max_grad_norm": 1.0, "lr": "tensor", "scaled": True}),
        (torch.bfloat16, {"max_grad_norm": 1.0, "fused": True}),
        (torch.bfloat16, {"max_grad_norm": 1.0, "stochastic_rounding": True}),
        (torch.float16, {"capturable": True, "scaled": True}),
    ],
    ids=str,
)
def test_no_fp64_op_runs_on_the_device(dtype, options, engine):
    options = dict(options)
    scaler, has_tensor_lr = co.GradScaler(enabled=options.pop("scaled", False)), options.pop("lr", None)
    optimizer = on_meta([(3, 4), (5,)], dtype, **options)
    if has_tensor_lr:
        optimizer.param_groups[0]["lr"] = torch.tensor(0.1, device="meta")
    scaler.scale(torch.ones((), device="meta"))
    scaler.minimize(optimizer)
    with DeviceOps() as seen:
        scaler.minimize(optimizer)
    assert seen.ops
    assert [op for op, tensors in seen.ops if any(t.dtype == torch.float64 for t in tensors)] == []


@pytest.mark.parametrize(("name", "options"), [*EVERY_RULE, ("AdamW", {"betas": (0.0, 0.999999)})], ids=label)
def test_coefficients_from_device_scalars_are_as_accurate_as_the_hosts(name, options, device, monkeypatch):
    tables = []

    def both_ways(kernel, sets, device, avoids_fp64):
        for taken in (0.0, 1.0, 4.0, 5.0, 999.0, 1e6):
            exact = [
                taken if own == "steps_taken" else value for own, value in zip(names, sets[0], strict=True)
            ]
            moved = [
                torch.tensor(value, device=device) if own in ("steps_taken", "lr") else value
                for own, value in zip(names, exact, strict=True)
            ]
            tables.append([coefficient_table(kernel, [own], device, avoids_fp64) for own in (moved, exact)])
        return coefficient_table(kernel, sets, device, avoids_fp64)

    optimizer = train(build(name, parameters([(4,)], device=device), "ascend", **options), range(1))
    names = co.explain(optimizer).buckets[0]._key.formula.scalar_names
    monkeypatch.setattr(ascend, "coefficient_table", both_ways)
    optimizer.step()
    assert tables
    for found, expected in tables:
        torch.testing.assert_close(found, expected, rtol=5e-7, atol=0, equal_nan=True)


@pytest.mark.stand_in
@pytest.mark.parametrize(("options", "moved"), [({}, 14), ({"master_weights": True}, 32)], ids=str)
def test_the_bytes_of_the_fused_op_and_the_nodes_in_front_of_it(options, moved, engine, monkeypatch):
    def counting(tensors, steps, **hyperparameters):
        weights, grads, *moments = (sum(tensor.nbytes for tensor in column) for column in tensors)
        calls.append(2 * weights + grads + 2 * sum(moments))

    optimizer, calls = on_meta(MODELS["gpt2"], torch.bfloat16, **options), []
    optimizer.step()
    monkeypatch.setattr(fused_op, "fused_adamw", counting)
    # The interpreter's own ops are not the step's.
    monkeypatch.setattr("tests.ascend.native_stand_in.run_graph", lambda graph, inputs, outputs: outputs)
    before = len(engine.runs)
    with DeviceOps() as seen:
        optimizer.step()
    others = sum(tensor.nbytes for _, tensors in seen.ops for tensor in set(tensors) if tensor.numel() > 8)
    assert len(calls) == 1 and calls[0] + others == moved * sum(map(math.prod, MODELS["gpt2"]))
    assert "route: ApplyAdamWV2" in str(co.explain(optimizer))
    tensors = len(MODELS["gpt2"])
    comparison = {"Cast": 2 * tensors, "Equal": tensors, "SelectV2": tensors}
    assert [counts([run]) for run in engine.runs[before:]] == ([comparison] if options else [])


@pytest.mark.parametrize("max_grad_norm", [None, 2.0])
@pytest.mark.parametrize("options", [{}, {"master_weights": True}], ids=str)
def test_the_fused_op_equals_eager(options, max_grad_norm, device, monkeypatch):
    monkeypatch.setattr(fused_op, "_COPIED", 400)
    runs = []
    for target in ("ascend", "eager"):
        torch.manual_seed(0)
        params = parameters([(50, 7), (9,), (), (30, 20)], torch.bfloat16, device)
        params[0].data = params[0].data.t()
        optimizer = co.AdamW([{"params": params[:3]}, {"params": params[3:], "lr": 0.1}], 0.05, **options)
        co.compile_step(optimizer, target, max_grad_norm, strict=True)
        for step in range(6):
            give_gradients(params)
            params[1].grad = params[1].grad if step % 2 else None
            optimizer.step()
        runs.append(optimizer)
    assert {bucket.route.split()[0] for bucket in co.explain(runs[0]).buckets} == {"ApplyAdamWV2"}
    found, expected = (torch.cat([p.flatten() for p in snapshot(run)[0]]).float() for run in runs)
    assert (found - expected).norm() < 2**-9 * expected.norm()


@pytest.mark.stand_in
def test_a_fused_op_that_computes_something_else_is_not_used(device, monkeypatch):
    def swapped(tensors, steps, beta1, beta2, **others):
        real(tensors, steps, beta1=beta2, beta2=beta1, **others)

    real = fused_op.fused_adamw
    monkeypatch.setattr(fused_op, "fused_adamw", swapped)
    monkeypatch.setattr(trial, "verdicts", {})
    with pytest.warns(MismatchWarning, match="ApplyAdamWV2 failed its check"):
        optimizer = train(build("AdamW", parameters([(4,)], torch.bfloat16), "ascend"), range(2))
    assert co.explain(optimizer).buckets[0].route == "1 GE graph call"


@pytest.mark.stand_in
def test_a_replay_is_one_graph_call_and_a_constant_number_of_ops(engine, monkeypatch):
    monkeypatch.setattr(capture, "record", None)
    issued = []
    for tensors in (3, 30):
        optimizer = on_meta([(3, 4)] * tensors, capturable=True)
        replay = co.capture(optimizer)
        replay()
        before = len(engine.runs)
        with monkeypatch.context() as patch, DeviceOps() as seen:
            # The interpreter's own ops are not the step's.
            patch.setattr("tests.ascend.native_stand_in.run_graph", lambda graph, inputs, outputs: outputs)
            replay()
        assert len(engine.runs) == before + 1
        issued.append(len([op for op, _ in seen.ops if op is not torch.ops.aten.copy_.default]))
    assert issued[0] == issued[1] < 40


def test_replays_follow_the_schedule_and_skip_overflows(device):
    runs = []
    for target in ("ascend", "eager"):
        torch.manual_seed(0)
        give_gradients(params := parameters([(3, 4), (5,)], device=device))
        optimizer, scaler = build("AdamW", params, target, capturable=True), co.GradScaler(init_scale=4.0)
        scaler.scale(torch.ones((), device=device))
        replay = co.capture(optimizer, scaler)
        for step in range(5):
            give_gradients(params)
            params[0].grad[0] *= math.inf if step == 2 else 1
            optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
            replay()
            scaler.update()
        runs.append((snapshot(optimizer), scaler.get_scale()))
    torch.testing.assert_close(*runs, rtol=2e-5, atol=2e-6)


@pytest.mark.stand_in
def test_the_report_names_each_route(monkeypatch, capsys):
    monkeypatch.setattr(routes, "SHAPES", [(40, 30), (7,)])
    monkeypatch.setattr(routes, "ROUNDS", 2)
    monkeypatch.setattr(routes, "targets_for", lambda device: ["ascend"])
    assert doctor._print_routes() == {"ok"}
    report = capsys.readouterr().out
    assert re.search(r"\| fp32 \| ascend \| 1 GE graph call \| ok \S+ \| [\d.]+ \| [\d.]+ \|", report)
    assert "| bf16, master | ascend | ApplyAdamWV2 after 1 GE graph call | ok" in report
    assert "| fp32, int8 state | ascend | 1 GE graph call | ok" in report
    assert "| Lamb, fp32 | ascend | 2 stages, 1 GE graph call | ok" in report
    assert f"| {routes.TRAINING} | ascend | one graph | ok" in report


@pytest.mark.stand_in
@pytest.mark.parametrize("outcome", ["MISMATCH", slowly("unavailable")])
def test_the_report_notices_a_fault_that_only_a_model_has(outcome, monkeypatch):
    def faulty(*inputs, **attrs):
        if outcome == "unavailable":
            raise RuntimeError("no kernel for this product")
        return real.compute(*inputs, **attrs) * 1.01

    real = OPS["MatMul"]
    for op in ("MatMul", "MatMulV2"):
        monkeypatch.setitem(OPS, op, real._replace(compute=faulty))
    monkeypatch.setattr(routes, "CASES", {})
    monkeypatch.setattr(routes, "targets_for", lambda device: ["ascend"])
    ((_, _, route, check, *_),) = routes.report_rows("cpu")
    assert check.startswith(outcome)
    assert ("one graph" if outcome == "MISMATCH" else "no kernel for this product") in route
