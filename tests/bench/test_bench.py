import importlib.util
import json
import math
import os
import platform
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from bench.overhead import cli as overhead
from bench.shared.agreement import check_agreement
from bench.shared.case import DTYPES, Case
from bench.shared.cold_start import ColdStart
from bench.shared.errors import Disagreement
from bench.shared.fresh_process import run_in_fresh_process
from bench.shared.optimizers import OPTIMIZERS
from bench.shared.parameter_sets import PARAMETER_SETS
from bench.shared.rows import ROWS, Stepper, select_rows
from bench.shared.tensors import as_parameters, random_gradients, random_weights
from bench.step import cli
from compiled_optim.measure import memory
from compiled_optim.measure.timing import Timing, time_interleaved
from tests.support.slow import slow

ROOT = Path(__file__).parents[2]


@pytest.fixture
def few_tensors(monkeypatch):
    monkeypatch.setitem(PARAMETER_SETS, "few", [(256,), (8, 768), (33, 17)])


@pytest.fixture
def fixed_times(monkeypatch):
    seconds = {"for-loop": 0.008, "foreach": 0.010, "fused": 0.003, "compiled": 0.004}
    monkeypatch.setattr(
        "bench.shared.comparison.time_interleaved",
        lambda steps, *_: {name: Timing.of([seconds[name]] * 2) for name in steps},
    )
    monkeypatch.setattr(cli, "measure_bandwidth", lambda device: 1e8)
    monkeypatch.setattr(cli, "save_plot", lambda *_: None)


def check(case, builders):
    weights = random_weights(case)
    gradients = [torch.empty_like(weight) for weight in weights]
    steppers = {name: build(case, as_parameters(weights, gradients)) for name, build in builders.items()}
    return check_agreement(case, steppers, weights, gradients)


def stock_with(**changes):
    def build(case, parameters):
        spec = OPTIMIZERS[case.optimizer]
        optimizer = spec.stock_class(parameters, **{**spec.options, **changes})
        return Stepper(optimizer, optimizer.step)

    return build


def exit_status(*arguments):
    try:
        return cli.main(list(arguments))
    except SystemExit as stop:
        return stop.code


@pytest.mark.usefixtures("few_tensors", "fixed_times")
@pytest.mark.parametrize("probes", [(1e8, 3e8), (3e8, 1e8)])
def test_bandwidth_is_the_best_before_and_after_a_comparison(probes, monkeypatch, tmp_path):
    readings = iter(probes)
    monkeypatch.setattr(cli, "measure_bandwidth", lambda device: next(readings))
    assert exit_status("--params", "few", "--rows", "fused", "--no-cold-start", "--out", str(tmp_path)) == 0
    assert json.loads((tmp_path / "adamw-cpu.json").read_text())["bandwidth_bytes_per_s"] == 3e8


@slow
def test_command_writes_table_json_and_plot(tmp_path):
    arguments = ["--params", "lora", "--rows", "foreach", "fused", "compiled", "--rounds", "3"]
    command = [sys.executable, "-m", "bench", *arguments, "--out", tmp_path]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert finished.returncode == 0, finished.stderr
    assert "ours compiled" in finished.stdout
    assert (tmp_path / "adamw-cpu.png").read_bytes().startswith(b"\x89PNG")
    report = json.loads((tmp_path / "adamw-cpu.json").read_text())
    assert report["machine"]["versions"]["torch"] == torch.__version__
    (comparison,) = report["comparisons"]
    assert comparison["moved_bytes"] == 200 * 6144 * 28
    rows = {row["row"]: row for row in comparison["rows"]}
    assert list(rows) == ["foreach", "fused", "compiled"]
    assert rows["fused"]["speedup"] == 1
    assert all(len(row["timing"]["samples_s"]) == 3 for row in rows.values())
    assert all(row["cold_start"]["first_call_s"] > 0 for row in rows.values())
    if memory.can_measure("cpu"):
        # foreach holds a denominator per weight, a quarter of what is resident, in blocks that malloc keeps.
        assert 20 < rows["foreach"]["step_peak_percent"] < 35
        assert rows["fused"]["step_peak_percent"] < 5


@pytest.mark.usefixtures("few_tensors")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_uncompiled_rows_agree(optimizer, dtype):
    case = Case(optimizer, "few", dtype)
    compiled = ("compiled", "ours-torch-compile")
    builders = {name: ROWS[name].build for name in select_rows(case, ["default"]) if name not in compiled}
    assert check(case, builders).keys() == builders.keys()


@pytest.mark.usefixtures("few_tensors")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("optimizer", "mistake"),
    [
        ("adamw", {"lr": 0.0}),
        ("adamw", {"lr": 0.11}),
        ("adamw", {"weight_decay": 0.0}),
        ("adamw", {"betas": (0.9, 0.99)}),
        ("adam", {"decoupled_weight_decay": True}),
        ("sgd", {"nesterov": True}),
        ("lion", {"betas": (0.0, 0.99)}),
        ("adadelta", {"rho": 0.8}),
        ("adagrad", {"lr_decay": 0.5}),
        ("adamax", {"betas": (0.9, 0.9)}),
        ("asgd", {"t0": 1e6}),
        ("asgd", {"lambd": 0.0}),
        ("nadam", {"momentum_decay": 0.0}),
        # Only the rectified branch reads eps.
        ("radam", {"eps": 10.0}),
        ("rmsprop", {"alpha": 0.98}),
        ("rprop", {"etas": (0.4, 1.2)}),
        ("rprop", {"etas": (0.5, 1.1)}),
        ("rprop", {"maximize": True}),
    ],
    ids=str,
)
def test_even_the_loosest_bound_catches_a_wrong_optimizer(optimizer, mistake, dtype):
    with pytest.raises(Disagreement, match="row 'for-loop'"):
        check(Case(optimizer, "few", dtype), {"for-loop": stock_with(**mistake)})


@pytest.mark.usefixtures("few_tensors")
def test_our_rows_may_not_round_after_each_op():
    with pytest.raises(Disagreement, match="row 'compiled'"):
        check(Case("adamw", "few", "bf16"), {"compiled": stock_with(foreach=False)})


@pytest.mark.usefixtures("few_tensors")
def test_one_nan_is_a_disagreement():
    def poisoned(case, parameters):
        parameters[-1].data[0, 0] = torch.nan
        return stock_with()(case, parameters)

    with pytest.raises(Disagreement, match="tensor 2"):
        check(Case("adamw", "few", "fp32"), {"for-loop": poisoned})


@pytest.mark.usefixtures("few_tensors")
def test_command_reports_no_speed_for_a_wrong_row(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(ROWS, "compiled", replace(ROWS["compiled"], build=stock_with(lr=0.101)))

    assert exit_status("--params", "few", "--out", str(tmp_path)) == 1
    assert "row 'compiled' disagrees" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--params", "gpt5"], "invalid choice: 'gpt5'"),
        (["--rounds", "1"], "must be at least 2"),
        (["--optimizer", "lion", "--rows", "fused"], "its rows are for-loop, eager, compiled, ours-torch"),
        (["--optimizer", "adamw", "lion", "--rows", "fused"], "lion gpt2 fp32 on cpu has no row 'fused'"),
        (["--rows", "npu-fused"], "has no row 'npu-fused'"),
        (["--params", "tiny", "--out", __file__], "for --out"),
        pytest.param(
            ["--device", "cuda"],
            "no such device",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is present"),
        ),
        pytest.param(
            ["--device", "npu"],
            "needs torch_npu",
            marks=pytest.mark.skipif(bool(importlib.util.find_spec("torch_npu")), reason="it is installed"),
        ),
    ],
)
def test_bad_arguments_are_explained(arguments, message, capsys):
    assert exit_status(*arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.usefixtures("few_tensors")
@pytest.mark.parametrize("compiles", [True, False])
def test_our_class_under_torch_compile_must_reach_our_kernel(compiles, monkeypatch, tmp_path, capsys):
    assert "ours-torch-compile" in select_rows(Case("adamw", "few", "fp32"), ["default"])
    monkeypatch.setattr(cli, "measure_bandwidth", lambda device: 1e8)
    if not compiles:
        monkeypatch.setattr(torch, "compile", lambda step: step)
    quick = ["--params", "few", "--rounds", "2", "--no-cold-start", "--out", str(tmp_path)]

    assert exit_status("--rows", "ours-torch-compile", *quick) == (0 if compiles else 2)
    printed = capsys.readouterr()
    assert ("ours, torch.compile(opt.step)" in printed.out) == compiles
    assert ("did not run through a kernel of ours" in printed.err) != compiles


@slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instruction sets are x86's")
def test_instruction_set_reaches_torch_and_the_report(tmp_path):
    arguments = ["--params", "specks", "--rows", "compiled", "--rounds", "2", "--no-cold-start"]
    command = [sys.executable, "-m", "bench", *arguments, "--instruction-set", "portable", "--out", tmp_path]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if "already chosen" in finished.stderr:  # Older releases of torch choose when they are imported.
        asked = {**os.environ, "ATEN_CPU_CAPABILITY": "default"}
        finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=asked)

    assert finished.returncode == 0, finished.stderr
    machine = json.loads((tmp_path / "adamw-cpu.json").read_text())["machine"]
    assert machine["instruction_set"] == "portable" and machine["cpu_capability"] in ("DEFAULT", "NO AVX")


@pytest.mark.parametrize(
    ("machine", "name", "message"),
    [
        ("x86_64", "avx512", "this CPU lacks avx512_f"),
        ("x86_64", "portable", "torch has already chosen AVX2"),
        ("aarch64", "avx2", "this CPU is aarch64"),
    ],
)
def test_an_instruction_set_that_cannot_be_had_is_refused(machine, name, message, monkeypatch, capsys):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "fma3": True}, raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    before = dict(os.environ)
    assert exit_status("--instruction-set", name) == 2
    assert message in capsys.readouterr().err
    assert os.environ == before


def test_a_case_too_big_for_the_machine_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(memory, "capacity_bytes", lambda device: 2**30)
    assert exit_status("--params", "gpt2") == 2
    assert "choose fewer with --rows" in capsys.readouterr().err


def test_disabled_compiling_is_refused(monkeypatch, capsys):
    monkeypatch.setenv("COMPILED_OPTIM_DISABLE", "1")
    assert exit_status("--params", "tiny") == 2
    assert "COMPILED_OPTIM_DISABLE is set" in capsys.readouterr().err


def test_gpt2_set_has_the_shapes_of_the_real_model():
    from transformers import GPT2Config, GPT2Model

    with torch.device("meta"):
        model = GPT2Model(GPT2Config())
    assert PARAMETER_SETS["gpt2"] == [tuple(parameter.shape) for parameter in model.parameters()]


def test_llama_set_has_the_shapes_of_the_real_model():
    from transformers import LlamaConfig, LlamaModel

    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    with torch.device("meta"):
        model = LlamaModel(LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3))
    assert PARAMETER_SETS["llama"] == [tuple(parameter.shape) for parameter in model.parameters()]


def test_resnet50_set_has_the_shapes_of_the_real_model():
    from transformers import ResNetConfig, ResNetForImageClassification

    with torch.device("meta"):
        model = ResNetForImageClassification(ResNetConfig(num_labels=1000))
    shapes = PARAMETER_SETS["resnet50"]
    assert sorted(shapes) == sorted(tuple(parameter.shape) for parameter in model.parameters())
    assert (len(shapes), sum(map(math.prod, shapes))) == (161, 25_557_032)


@pytest.mark.usefixtures("few_tensors", "fixed_times")
@pytest.mark.parametrize("complete", [True, False])
def test_summary_holds_each_optimizer_to_its_own_target(complete, tmp_path, capsys):
    rows = ["for-loop", "fused", "compiled", *(["foreach"] if complete else [])]
    quick = ["--params", "few", "--target", "eager", "--no-cold-start", "--out", str(tmp_path)]
    assert exit_status("--optimizer", "adagrad", "rprop", "lion", "--rows", *rows, *quick) == 0

    summary = [line.split()[5:] for line in capsys.readouterr().out.splitlines()[-3:]]
    # 6,961 elements of 20, 28 and 20 bytes, in 4 ms at 100 MB/s.
    assert summary == [
        ["4", "fused", "3", "0.75x", *(["0.97x", "missed"] if complete else ["-"]), "35%"],
        ["4", "for-loop", "8", "2.00x", *(["3x", "missed"] if complete else ["-"]), "49%"],
        ["4", "for-loop", "8", "2.00x", "3x", "missed", "35%"],
    ]
    assert json.loads((tmp_path / "rprop-cpu.json").read_text())["summary"][0]["speedup"] == 2


def test_all_means_every_optimizer_on_one_case():
    cases = cli.select_cases(cli.build_parser().parse_args(["--optimizer", "all"]))
    assert cases == [Case(name, "gpt2", "fp32") for name in OPTIMIZERS]


@pytest.mark.usefixtures("fixed_times")
def test_overhead_takes_first_steps_after_one_that_fills_the_cache(monkeypatch, tmp_path, capsys):
    filled = set()

    def first_call(case, row, caches=None):
        seconds = 0.06 if row == "fused" else 0.09 if caches in filled - {None} else 3.0
        filled.add(caches)
        return ColdStart(seconds, None, None, 0.05)

    monkeypatch.setitem(PARAMETER_SETS, "specks", [(8,)] * 10)
    monkeypatch.setattr(overhead, "measure_cold_start", first_call)
    assert (
        overhead.main(["--params", "specks", "--repeats", "1", "--target", "eager", "--out", str(tmp_path)])
        == 0
    )

    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["ours", "compiled", "400.00", "0.75x"] in lines
    assert {"NAdam", "stochastic-int8", "DTensors"} <= {line[0] for line in lines if len(line) == 3}
    assert ["specks", "2950", "40", "10"] in lines


def test_gradients_are_distinct_and_their_fp16_second_moment_is_normal():
    gradients = torch.stack(list(random_gradients(Case("adamw", "tiny", "fp16"))))
    assert len(gradients.unique(dim=0)) == len(gradients)
    assert (gradients.square() * 1e-3).min() > torch.finfo(torch.float16).smallest_normal


def test_rows_take_turns_in_rotating_order():
    calls = []
    steps = {name: lambda name=name: calls.append(name) for name in "abc"}
    time_interleaved(steps, "cpu", lambda: calls.append("|"), rounds=3)
    assert "".join(calls) == "|abc|bca|cab"


def cache_folders():
    variables = ("COMPILED_OPTIM_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    return {tempfile.gettempdir(), *(os.environ[variable] for variable in variables)}


def test_fresh_processes_share_no_cache_unless_given_one(tmp_path):
    assert run_in_fresh_process(cache_folders).isdisjoint(run_in_fresh_process(cache_folders))
    given = run_in_fresh_process(cache_folders, str(tmp_path))
    assert all(Path(folder).is_relative_to(tmp_path) for folder in given)
