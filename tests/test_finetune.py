import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench import finetune
from bench.corpus import read_text
from bench.training import warm_up_then_cosine

SHORT_RUN = ["--steps", "3", "--batch-size", "1", "--length", "16"]


def test_distilgpt2_learns_alike_under_all_three_optimizers(tmp_path):
    command = [sys.executable, finetune.__file__, *SHORT_RUN]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert finished.returncode == 0, finished.stderr
    report = json.loads((tmp_path / "bench-results" / "finetune-cpu.json").read_text())
    ours, reference = (report["outcomes"][name] for name in (finetune.OURS, finetune.REFERENCE))
    assert len(ours["losses"]) == 3
    assert ours["losses"] == pytest.approx(reference["losses"], abs=1e-4)
    assert ours["held_out_after"] < report["held_out_before"]


def test_a_slightly_wrong_optimizer_fails_the_run(monkeypatch, tmp_path, capsys):
    factories = {
        finetune.REFERENCE: lambda groups, lr: torch.optim.AdamW(groups, lr=lr, fused=True),
        finetune.OURS: lambda groups, lr: torch.optim.AdamW(groups, lr=1.05 * lr, fused=True),
    }
    monkeypatch.setattr(finetune, "optimizer_factories", lambda target: factories)

    assert finetune.main([*SHORT_RUN, "--out", str(tmp_path)]) == 1
    assert "the loss curve of 'ours compiled'" in capsys.readouterr().err


def test_a_nan_loss_never_agrees():
    assert finetune.largest_gap([1.0, math.nan], [1.0, math.nan]) > finetune.LOSS_TOLERANCE


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "missing.txt"], "cannot read --text"),
        (["--text", "short.txt"], "too few for a batch"),
        (["--model", "./empty"], "cannot load --model"),
        (["--length", "2000"], "1024 positions"),
        (["--lr", "0"], "--lr must be positive"),
    ],
)
def test_bad_arguments_are_explained(arguments, message, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    Path("short.txt").write_text("Too short to train on.")
    Path("empty").mkdir()

    assert finetune.main(arguments) == 2
    assert message in capsys.readouterr().err


def test_default_text_repeats_no_paragraph():
    paragraphs = read_text(None).split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 100


def test_schedule_rises_then_falls():
    factors = [warm_up_then_cosine(step, steps=30) for step in range(31)]
    assert factors[:4] == [0.25, 0.5, 0.75, 1.0]
    assert factors[3:] == sorted(factors[3:], reverse=True)
    assert factors[-1] == 0
