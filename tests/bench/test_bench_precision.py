import json
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from bench.precision import cli as precision
from bench.precision.rows import PRECISION_ROWS
from bench.shared.footprint import bytes_of
from bench.shared.parameter_sets import PARAMETER_SETS
from compiled_optim.measure import memory

SHAPES = [(64, 768), (33, 17)]
ELEMENTS = 64 * 768 + 33 * 17


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.setitem(PARAMETER_SETS, "few", SHAPES)
    monkeypatch.setattr(precision, "measure_bandwidth", lambda device: 1e9)
    # Each reading starts with a full garbage collection.
    monkeypatch.setattr(memory, "peak_extra_bytes", lambda work, device: 0)
    for module in ("torchao", "torchao.optim", "heavyball"):
        monkeypatch.setitem(sys.modules, module, None)
    quick = ["--params", "few", "--target", "eager", "--rounds", "2", "--out", str(tmp_path)]
    return lambda *arguments: precision.main([*quick, *arguments])


def test_bytes_are_counted_and_missing_peers_are_noted(run, tmp_path, capsys):
    assert run() == 0

    printed = capsys.readouterr().out
    assert "pip install torchao" in printed and "pip install heavyball" in printed
    assert "against torch fused on fp32 masters" in printed
    rows = json.loads((tmp_path / "precision-cpu.json").read_text())["rows"]
    held_least_and_moved = {
        name: [
            round(total / ELEMENTS, 2)
            for total in (sum(row["footprint"].values()), row["must_move_bytes"], row["moved_bytes"])
        ]
        for name, row in rows.items()
    }
    assert held_least_and_moved == {
        "torch": [20, 28, 40],
        "master": [16, 28, 30],
        "remainder": [14, 26, 26],
        "remainder-bf16": [10, 18, 18],
        "remainder-fp16": [10, 18, 24],
        "remainder-fp8": [8, 14, 18],
        "stochastic-bf16": [8, 14, 14],
        "stochastic-fp8": [6, 10, 14],
        "remainder-int8": [8.13, 14.25, 14.25],
        "stochastic-int8": [6.13, 10.25, 10.25],
        "fp16-weights": [16, 28, 30],
    }


@pytest.mark.parametrize("name", ["master", "stochastic-fp8"])
@pytest.mark.parametrize(
    "mistake", [{"lr": 0.0}, {"lr": 0.11}, {"weight_decay": 0.0}, {"betas": (0.5, 0.999)}], ids=str
)
def test_a_wrong_row_is_not_timed(name, mistake, run, monkeypatch, tmp_path, capsys):
    row = PRECISION_ROWS[name]
    monkeypatch.setitem(PRECISION_ROWS, name, replace(row, build=partial(row.build, **mistake)))

    assert run("--rows", name) == 1
    assert f"row {name!r} disagrees with fp32 AdamW" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_only_missing_peers_is_bad_input(run, capsys):
    assert run("--rows", "heavyball") == 2
    assert "none of the rows can run" in capsys.readouterr().err


def test_rows_too_big_for_the_machine_are_refused(run, monkeypatch, capsys):
    monkeypatch.setattr(memory, "capacity_bytes", lambda device: 2**30)
    assert run("--params", "gpt2") == 2
    assert "choose fewer with --rows" in capsys.readouterr().err


def test_a_wrapper_counts_as_its_inner_tensors_and_a_shared_one_counts_once():
    shared = torch.zeros(10)
    assert bytes_of({"a": {0: TwoTensor(shared, torch.zeros(10))}, "b": [shared, 3]}) == 80
