"""`compile_step(target="ascend")`."""

import signal

import pytest
import torch
import torchair
from torch.optim.lr_scheduler import OneCycleLR
from torch.overrides import TorchFunctionMode

import compiled_optim as co
from compiled_optim.step import native_scan
from compiled_optim.step.prepare import Planner
from compiled_optim.targets import coefficients, trial
from compiled_optim.targets.ascend import bridge, fused_op
from compiled_optim.targets.ascend import target as ascend
from compiled_optim.targets.base import MismatchWarning, is_mismatch
from tests.ascend.cases.checks import assert_safe, counts, one_step
from tests.ascend.ge.ops import OPS
from tests.support.configurations import ALL, COVERING, FORMATS, OTHER_RULES, WITH_A_RULE, build, label
from tests.support.overwriting import assert_a_write_is_honoured
from tests.support.scaling import scaled_step
from tests.support.slow import slow_if, slowly
from tests.support.twins import Twins, assert_unchanged, give_gradients, parameters, snapshot

SHAPES = [(3, 4)] * 9 + [(), (0,)]


@pytest.fixture(autouse=True)
def no_shared_graphs():
    ascend._graphs.clear()


def on_ascend(device, name="AdamW", shapes=SHAPES, dtype=torch.float32, **options):
    return Twins(name, parameters(shapes, dtype, device), target="ascend", **options)


@pytest.mark.parametrize("library", [co, torch.optim], ids=["ours", "stock"])
@pytest.mark.parametrize(
    ("name", "options", "op"),
    [
        ("AdamW", {}, "ApplyAdamW"),
        ("Adam", {}, "ApplyAdamW"),
        ("SGD", {"momentum": 0.9}, "ApplyMomentumD"),
        ("SGD", {"momentum": 0.9, "nesterov": True}, "ApplyMomentumD"),
    ],
)
def test_one_node_per_tensor_over_20_scheduled_steps(name, options, op, library, device, engine):
    twins = on_ascend(device, name, library=library, **options).schedule(
        OneCycleLR, max_lr=0.05, total_steps=22
    )
    loaded = len(twins.step() and engine.graphs)
    runs = one_step(engine, twins.step(18))
    twins.check(tolerance=1e-5)
    assert counts(runs) == {op: 10, "Unpack": len(runs)}
    assert len(runs) == 1 and len(engine.graphs) == loaded
    assert_safe(runs)


@pytest.mark.parametrize(("name", "options"), [*COVERING, *(slowly(*own) for own in ALL)], ids=label)
def test_every_option(name, options, device, engine):
    twins = on_ascend(device, name, [(5, 3)], **options).step(19)
    runs = one_step(engine, twins)
    twins.check(tolerance=1e-5)
    assert_safe(runs)
    fusable = not options.get("amsgrad") and (name != "SGD" or bool(options.get("momentum")))
    assert counts(runs)["ApplyAdamW"] + counts(runs)["ApplyMomentumD"] == fusable


@pytest.mark.parametrize(("name", "options"), OTHER_RULES, ids=label)
def test_every_other_rule_capturable_scaled_and_clipped(name, options, device, engine):
    twins, scaler = (
        on_ascend(device, name, [(5, 3), (15,)], max_grad_norm=2.0, capturable=True, **options),
        co.GradScaler(),
    )
    for poison in [None, float("inf"), *[None] * 7]:
        scaled_step(twins, scaler, poison, max_norm=2.0)
    twins.check(tolerance=1e-5)
    assert_safe(engine.graphs)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        # The dtypes take turns.
        *(
            slow_if(row % 2 != column, name, dtype)
            for row, name in enumerate(WITH_A_RULE)
            for column, dtype in enumerate((torch.float32, torch.bfloat16))
        ),
        *((name, dtype) for name in ("AdamW", "SGD", "NAdam") for dtype in (torch.float64, torch.float16)),
    ],
    ids=str,
)
def test_every_exported_optimizer_lowers(name, dtype, device, engine, monkeypatch):
    monkeypatch.setattr(fused_op, "suits", lambda bucket: False)  # That route is in test_floor.py.
    results = []
    for target in ("ascend", "eager"):
        torch.manual_seed(0)
        params = parameters([(5, 3)], dtype, device)
        optimizer = build(name, params, target, lr=0.1)
        for _ in range(3):
            give_gradients(params)
            optimizer.step()
        results.append(params)
    torch.testing.assert_close(*results)
    assert_safe(engine.graphs)


def test_zero_lr_changes_no_weight(device):
    twins = Twins(params=[torch.nn.Parameter(torch.arange(4.0, device=device))], target="ascend", lr=0.0)
    twins.step(gradient=torch.zeros_like).step()
    assert twins.params[0].tolist() == [0, 1, 2, 3]


def test_missing_gradients_compile_at_most_two_graphs_per_size_and_the_first_steps(device):
    twins = on_ascend(device, shapes=[(3, 4)] * 10 + [(6, 2), (5,)])
    for _ in range(30):
        twins.step(missing=set(torch.randperm(12)[: torch.randint(12, ())].tolist()))
    assert twins.check(tolerance=1e-5).report.compilations == 4


def on_meta(shapes):
    params = parameters(shapes, device="meta")
    give_gradients(params)
    optimizer = co.compile_step(co.AdamW(params), "ascend", strict=True)
    optimizer.step()
    return optimizer


def test_a_new_steady_set_of_gradients_gets_one_graph_a_bounded_number_of_times(device, engine):
    twins, calls = on_ascend(device, shapes=[(size,) for size in range(2, 8)]), []
    for missing in [*range(6), 0]:
        twins.step(ascend.STEADY_STEPS, missing={missing})
        before = len(engine.runs)
        calls.append(len(twins.step(missing={missing}) and engine.runs[before:]))
    twins.check(tolerance=1e-5)
    assert calls[:6] == [1] * ascend.MOST_WHOLE_GRAPHS + [5, 5]


@pytest.mark.stand_in
@pytest.mark.parametrize("counts_on_device", [False, True])
def test_one_upload_and_no_read_back(counts_on_device, monkeypatch):
    """Reading a meta tensor raises."""
    optimizer = on_meta([(3, 4)] * 20 + [(5,)])
    if counts_on_device:
        optimizer.param_groups[0]["lr"] = torch.tensor(0.1, device="meta")
        for state in optimizer.state.values():
            state["step"] = state["step"].to("meta")
    uploads, upload = [], coefficients.upload
    monkeypatch.setattr(
        coefficients, "upload", lambda t, device: uploads.append(t.device != device) or upload(t, device)
    )
    optimizer.step()
    assert sum(uploads) == 1


def test_private_formats_keep_their_shape_and_stay_elementwise(device, engine, monkeypatch):
    monkeypatch.setattr(bridge, "private_format", lambda tensor: 29 if tensor.dim() == 2 else None)
    twins = on_ascend(device, shapes=[(3, 4), (12,)]).step(3)
    runs = one_step(engine, twins)
    twins.check()
    assert sorted(counts([run])["ApplyAdamW"] for run in runs) == [0, 1]


@pytest.mark.stand_in
def test_a_graph_serves_one_stream_and_one_set_of_formats(device, engine, monkeypatch):
    twins, graphs = on_ascend(device, shapes=[(3, 4)]), []
    monkeypatch.setattr(bridge, "allows_private_formats", lambda _: True)
    for form, stream in [(29, 0), (29, 0), (3, 0), (3, 1), (29, 0)]:
        monkeypatch.setattr(bridge, "private_format", lambda _, form=form: form)
        monkeypatch.setattr(bridge, "current_stream", lambda _, stream=stream: stream)
        graphs.append(id(one_step(engine, twins)[-1]))
    twins.check()
    assert [graphs.index(graph) for graph in graphs] == [0, 0, 2, 3, 0]


def test_loading_torchair_leaves_the_signal_handlers(device):
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert signal.getsignal(signal.SIGINT) in (signal.default_int_handler, signal.SIG_IGN)


@pytest.mark.stand_in
def test_clipping_does_not_copy_16_bit_gradients_and_scalars_stay_fp64():
    class AsOnAnNpu(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            assert function is not torch._foreach_norm or kwargs["dtype"] == args[0][0].dtype
            is_cast = function is torch.Tensor.double or (
                function is torch.Tensor.to and [*args[1:], *(kwargs or {}).values()][0] is torch.float64
            )
            assert not (is_cast and type(args[0]) is torch.Tensor and args[0].is_meta), "this gives fp32"
            return function(*args, **(kwargs or {}))

    give_gradients(params := parameters([(3,), (4,)], torch.bfloat16, "meta"))
    optimizer = co.compile_step(co.NAdam(params, capturable=True), "ascend", max_grad_norm=1.0, strict=True)
    optimizer.step()
    with AsOnAnNpu():
        optimizer.step()


def test_config_is_inherited(device, engine):
    config, seen = torchair.CompilerConfig(), []
    config.post_grad_custom_post_pass = lambda gm, inputs, config: seen.append(gm)
    config.experimental_config.topology_sorting_strategy = "BFS"
    twins = on_ascend(device, shapes=[(4,)])
    co.compile_step(twins.optimizer, "ascend", strict=True, compiler_config=co.install_ascend_passes(config))
    run = one_step(engine, twins)[-1]  # A fused op's own check may come first.
    twins.check()
    assert seen and run.options["ge.topoSortingMode"] == "0"


def test_configs_that_cannot_work_are_refused():
    config = torchair.CompilerConfig()
    config.mode = "reduce-overhead"
    with pytest.raises(ValueError, match="max-autotune"):
        co.compile_step(co.SGD(parameters()), "ascend", compiler_config=config)
    with pytest.raises(TypeError, match="CompilerConfig"):
        co.install_ascend_passes({})


@pytest.mark.stand_in
@pytest.mark.parametrize(("op", "name"), [("ApplyAdamW", "AdamW"), ("ApplyMomentumD", "SGD")])
def test_a_cann_op_that_computes_something_else_is_not_used(op, name, device, engine, monkeypatch):
    def swapped(*inputs, **attrs):
        return real.compute(inputs[1], inputs[0], *inputs[2:], **attrs)

    real = OPS[op]
    monkeypatch.setitem(OPS, op, real._replace(compute=swapped))
    monkeypatch.setattr(trial, "verdicts", {})
    options = {"momentum": 0.9} if name == "SGD" else {}
    with pytest.warns(MismatchWarning, match=f"in place of {op}.*differs from eager") as caught:
        twins = on_ascend(device, name, [(4,)], **options).step(3).check()
    assert sum(issubclass(w.category, co.FallbackWarning) for w in caught) == 1
    assert op not in counts(one_step(engine, twins))


@pytest.mark.stand_in
def test_a_graph_that_fails_on_its_first_call_has_written_nothing(device, monkeypatch):
    twins = on_ascend(device, shapes=[(4,), (5,)]).step(missing={1})
    give_gradients(twins.params)
    before = snapshot(twins.optimizer)
    monkeypatch.setattr(bridge, "lower", lambda *_: lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match="ascend target failed"):
        twins.optimizer.step()
    assert_unchanged(twins.optimizer, before)


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("op", "fault", "options", "message"),
    [
        ("Sqrt", lambda result: result * 1.001, {"amsgrad": True}, "differs from eager"),
        ("FloorDiv", lambda result: result + (result % 512 == 5), {"master_weights": "remainder"}, "inexact"),
    ],
)
def test_a_kernel_that_computes_something_else_never_runs(op, fault, options, message, device, monkeypatch):
    real = OPS[op]
    monkeypatch.setitem(OPS, op, real._replace(compute=lambda *inputs: fault(real.compute(*inputs))))
    monkeypatch.setattr(trial, "verdicts", {})
    give_gradients(params := parameters([(4,)], torch.float32 if op == "Sqrt" else torch.bfloat16))
    optimizer = build("AdamW", params, "ascend", **options)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=f"failed its check.*{message}") as caught:
        optimizer.step()
    assert is_mismatch(caught.value)
    assert_unchanged(optimizer, before)


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("name", "options", "finds_equal"),
    [
        ("AdamW", {}, False),
        ("AdamW", {"maximize": True}, True),
        slowly("AdamW", {}, True),
        slowly("AdamW", {"maximize": True}, False),
        slowly("Lamb", {}, False),
    ],
    ids=str,
)
def test_masters_survive_a_compiler_that_gets_the_cast_wrong(name, options, finds_equal, engine, monkeypatch):
    """Never equal is what leaving the rounding out comes to. Each fault shows in only one planted case."""
    real = OPS["Equal"]

    def faulty(left, right):
        return (
            real.compute(left, right).fill_(finds_equal) if left.itemsize == 2 else real.compute(left, right)
        )

    monkeypatch.setitem(OPS, "Equal", real._replace(compute=faulty))
    monkeypatch.setattr(trial, "verdicts", {})
    optimizer = build(name, parameters([(6, 8)], torch.bfloat16), "ascend", master_weights=True, **options)
    with pytest.warns(MismatchWarning, match="^Masters are compared with their weights in arithmetic"):
        assert_a_write_is_honoured(optimizer, optimizer.step)
    assert counts(engine.runs[-1:])["ApplyAdamW"] == ("maximize" in options)
    assert_safe(engine.runs)


@pytest.mark.stand_in
def test_an_op_that_does_not_compile_is_worked_around_and_is_no_mismatch(device, monkeypatch):
    monkeypatch.delitem(OPS, "ApplyAdamW")
    monkeypatch.setattr(trial, "verdicts", {})
    with pytest.warns(co.FallbackWarning, match="in place of ApplyAdamW") as caught:
        on_ascend(device, shapes=[(4,)]).step(2).check()
    assert not any(is_mismatch(warning.message) for warning in caught)


@pytest.mark.stand_in
def test_a_fault_that_a_sum_would_average_away_is_noticed(monkeypatch):
    def faulty(x):
        result = real.compute(x).clone()
        result.view(-1)[::50] *= 1.001
        return result

    real = OPS["Sqrt"]
    monkeypatch.setitem(OPS, "Sqrt", real._replace(compute=faulty))
    monkeypatch.setattr(trial, "verdicts", {})
    give_gradients(params := parameters([(6, 8)]))
    with pytest.raises(RuntimeError, match="differs from eager"):
        build("Lamb", params, "ascend").step()
    assert len(trial.verdicts) == 1, "the first stage, which only sums, has passed"


@pytest.mark.parametrize("form", [(torch.float32, {}), FORMATS["stochastic"]], ids=["fp32", "stochastic"])
@pytest.mark.parametrize("counts", [{}, {"capturable": True}], ids=["host_counts", "device_counts"])
def test_the_native_checks_call_the_graph_that_pythons_built(form, counts, device, engine, monkeypatch):
    if counts:  # Values on the host then reach the step as tensors, as those on an NPU do.
        monkeypatch.setattr("compiled_optim.state.scalars._CELLS", {})

    def train(left_out):
        torch.manual_seed(0)
        params = parameters([(3, 4), (5,), (1 if counts else 0,), (2, 3), (7,), (4,)], form[0], device)
        groups = [{"params": params[:3], "lr": 0.02}, {"params": params[3:5]}, {"params": params[5:]}]
        groups[1]["maximize"] = True
        optimizer = build("AdamW", groups, "ascend", **form[1], **counts)
        with monkeypatch.context() as patch:
            for step in range(4):
                give_gradients(params)
                version = params[0]._version
                optimizer.step()
                assert params[0]._version > version
                if not step:
                    loaded = len(engine.graphs)
                    patch.setattr(*left_out)
        assert len(engine.graphs) == loaded
        return snapshot(optimizer)

    native_scan.loading().result()
    in_python = train((native_scan.NativeScan, "prepare", lambda *_: None))
    natively = train((Planner, "prepare", lambda *_: pytest.fail("declined")))
    torch.testing.assert_close(natively, in_python, rtol=0, atol=0)


def _replace_data(params, state):
    params[0].data = params[0].data + 1


def _replace_state(params, state):
    state[params[1]].update({key: value * 2 for key, value in state[params[1]].items()})


def _reshape(params, state):
    for tensor in (params[0], state[params[0]]["exp_avg"], state[params[0]]["exp_avg_sq"]):
        tensor.data = tensor.data.view(4, 3)
    params[0].grad = None


def _transpose_memory(params, state):
    for tensor in (params[0], state[params[0]]["exp_avg"], state[params[0]]["exp_avg_sq"]):
        tensor.data = tensor.data.t().contiguous().t()


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
@pytest.mark.parametrize("decays", [(0.1, 0.1), (0.1, 0.0)], ids=["one_kernel", "two_kernels"])
def test_a_steady_step_sees_each_tensor_that_is_replaced(options, decays, device):
    def groups(params):
        return [{"params": params[i::2], "weight_decay": decay} for i, decay in enumerate(decays)]

    native_scan.loading().result()
    params = parameters([(3, 4), (5,), (2, 3), (7,)], device=device)
    expected = [param.detach().cpu().clone().requires_grad_() for param in params]
    optimizer = build("AdamW", groups(params), "ascend", lr=0.1, **options)
    stock = torch.optim.AdamW(groups(expected), lr=0.1, foreach=False)
    for change in (*[None] * 4, _replace_data, _replace_state, _reshape, _transpose_memory):
        if change:
            change(params, optimizer.state)
            change(expected, stock.state)
        for param, twin in zip(params, expected, strict=True):
            twin.grad = torch.randn_like(twin)
            param.grad = twin.grad.to(device, copy=True)
        optimizer.step()
        stock.step()
        torch.testing.assert_close(params, expected, check_device=False)
