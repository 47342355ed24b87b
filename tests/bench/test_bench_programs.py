"""The programs for staged optimizers, pretraining and the released baseline, on tiny inputs."""

import json
import subprocess
import sys

import pytest

from bench.pretrain import cli as pretrain
from bench.shared.parameter_sets import PARAMETER_SETS
from bench.staged import cli as staged
from tests.support.documented import ROOT
from tests.support.slow import EVERYTHING, slow


@pytest.fixture
def few_tensors(monkeypatch):
    monkeypatch.setitem(PARAMETER_SETS, "tiny", [(4,), (4,), (16, 40), (40, 16)])
    monkeypatch.setattr(staged, "measure_bandwidth", lambda device: 1e9)


@pytest.mark.usefixtures("few_tensors")
def test_staged_checks_agreement_and_then_times(tmp_path, monkeypatch, capsys):
    arguments = ["--params", "tiny", "--rounds", "2", "--out", str(tmp_path), "--only", "adafactor", "muon"]
    assert staged.main(arguments) == 0
    results = json.loads((tmp_path / "staged-cpu.json").read_text())["results"]["tiny"]
    assert list(results) == ["adafactor", "muon"] and "fused AdamW" in results["adafactor"][0]
    assert "its iteration alone" in results["muon"][0]
    monkeypatch.setattr(staged.MuonLoop, "step", lambda self: self.param_groups[0]["params"][0].data.neg_())
    assert staged.main(arguments) == 1
    assert "muon: our update is" in capsys.readouterr().err


def test_pretraining_learns_and_resumes_and_both_muons_agree(tmp_path, monkeypatch):
    def results(*more):
        size = ["--steps", "8", "--width", "16", "--layers", "1", "--seeds", "2", "--sweep", "0.01", "0.5"]
        assert pretrain.main([*size, "--rounds", "2", "--out", str(tmp_path), *more]) == 0
        return json.loads((tmp_path / "pretrain-cpu.json").read_text())["results"]

    names = [name for name in pretrain.ENTRIES if EVERYTHING or name in ("adamw", "muon", "torch-muon")]
    found = results("--only", *names)
    for result in found.values():
        (lr, losses, held_out_loss), other_seed = result["runs"]
        assert held_out_loss == min(result["sweep"].values()) == result["sweep"][str(lr)]
        assert losses[-1] < losses[0] - 0.2 and other_seed[1] != losses
    if "torch-muon" in found:
        assert found["muon"]["runs"][0][1] == pytest.approx(found["torch-muon"]["runs"][0][1], abs=0.01)
    assert (tmp_path / "pretrain-cpu.png").exists()
    monkeypatch.delattr(pretrain.Runs, "_train")
    assert results("--resume", "--rounds", "0", "--only", "adamw") == {"adamw": found["adamw"]}


@slow
def test_the_released_commit_takes_the_same_steps():
    command = [sys.executable, "-m", "bench.baseline", "--params", "lora", "--rounds", "2"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "adamw lora stochastic-fp8" in done.stdout, done.stderr
