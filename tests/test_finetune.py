import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import compiled_optim as co
from bench import finetune
from bench.corpus import read_text
from bench.training import warm_up_then_cosine

SHORT_RUN = ["--steps", "3", "--batch-size", "1", "--length", "12"]


def test_distilgpt2_learns_alike_under_all_three_optimizers(tmp_path):
    command = [sys.executable, finetune.__file__, *SHORT_RUN]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert finished.returncode == 0, finished.stderr
    report = json.loads((tmp_path / "bench-results" / "finetune-cpu.json").read_text())
    ours, reference = (report["outcomes"][name] for name in (finetune.OURS, finetune.REFERENCE))
    assert len(ours["losses"]) == 3
    assert ours["losses"] == pytest.approx(reference["losses"], abs=1e-4)
    assert ours["held_out_after"] < report["held_out_before"]


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=1)).save_pretrained(folder)
    AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(("lr_factor", "status"), [(1.0, 0), (1.05, 1)])
def test_a_slightly_wrong_optimizer_fails_the_run(
    lr_factor, status, small_model, monkeypatch, tmp_path, capsys
):
    factories = {
        finetune.REFERENCE: torch.optim.AdamW,
        finetune.OURS: lambda groups, lr: co.AdamW(groups, lr=lr_factor * lr),
    }
    monkeypatch.setattr(finetune, "optimizer_factories", lambda target: factories)
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 10)

    assert finetune.main([*SHORT_RUN, "--model", small_model, "--text", "text.txt", "--lr", "0.01"]) == status
    assert ("the loss curve of 'ours compiled'" in capsys.readouterr().err) == bool(status)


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
def test_bad_arguments_are_explained(arguments, message, small_model, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    Path("short.txt").write_text("Too short to train on.")
    Path("empty").mkdir()

    assert finetune.main(["--model", small_model, *arguments]) == 2
    assert message in capsys.readouterr().err


def test_default_text_repeats_no_paragraph():
    paragraphs = read_text(None).split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 100


def test_schedule_rises_then_falls():
    factors = [warm_up_then_cosine(step, steps=30) for step in range(31)]
    assert factors[:4] == [0.25, 0.5, 0.75, 1.0]
    assert factors[3:] == sorted(factors[3:], reverse=True)
    assert factors[-1] == 0
