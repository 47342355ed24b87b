import copy
import json
import math
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import compiled_optim as co
from bench.finetune import cli as finetune
from bench.finetune import outcomes
from bench.finetune.corpus import read_text
from bench.finetune.training import Training, warm_up_then_cosine
from tests.support.slow import slow

SHORT_RUN = ["--steps", "3", "--batch-size", "1", "--length", "12"]


@pytest.fixture(scope="module")
def tokenizer():
    """Downloads distilgpt2. Many sites cannot reach the hub, and only in CI is that a failure."""
    for wait in (2, 10, None):
        try:
            GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
            return AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        except OSError as error:
            if wait is None and os.environ.get("CI"):
                raise
            time.sleep(wait) if wait else pytest.skip(f"distilgpt2 cannot be downloaded: {error}")


@slow
@pytest.mark.usefixtures("tokenizer")
def test_distilgpt2_learns_alike_under_all_three_optimizers(tmp_path):
    command = [sys.executable, Path(finetune.__file__).parent, *SHORT_RUN, "--fp32-only"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert finished.returncode == 0, finished.stderr
    report = json.loads((tmp_path / "bench-results" / "finetune-cpu.json").read_text())
    ours, reference = (report["outcomes"][name] for name in (finetune.OURS, finetune.REFERENCE))
    assert "-> cpu" in report["explain"]
    assert len(ours["losses"]) == 3
    assert ours["losses"] == pytest.approx(reference["losses"], abs=1e-4)
    assert ours["held_out_after"] < ours["held_out_before"]


@pytest.fixture(scope="module")
def small_model(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=1)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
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

    arguments = ["--model", small_model, "--text", "text.txt", "--lr", "0.01", "--fp32-only"]
    assert finetune.main([*SHORT_RUN, *arguments]) == status
    assert ("the loss curve of 'ours compiled'" in capsys.readouterr().err) == bool(status)


@pytest.mark.parametrize(
    ("arithmetic", "lr", "lr_factor", "complaint"),
    [
        ("bf16", 0.01, 1.0, None),
        ("fp32", 0.01, 0.3, "the held-out loss of"),
        ("fp32", 0.001, 0.8, "recovers"),
    ],
)
def test_bf16_variants_must_learn_as_much_as_fp32(
    arithmetic, lr, lr_factor, complaint, small_model, monkeypatch, tmp_path, capsys
):
    def scaled(factory, groups, lr):
        return factory(groups, lr=lr_factor * lr)

    factories = {name: partial(scaled, factory) for name, factory in finetune.bf16_factories("eager").items()}
    monkeypatch.setattr(finetune, "bf16_factories", lambda target: factories)
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 10)
    arguments = ["--model", small_model, "--text", "text.txt", "--target", "eager", "--lr", str(lr)]

    status = finetune.main([*SHORT_RUN, *arguments, "--arithmetic", arithmetic])

    errors = capsys.readouterr().err
    assert status == (1 if complaint else 0), errors
    assert complaint is None or complaint in errors
    report = json.loads(Path("bench-results/finetune-cpu.json").read_text())["outcomes"]
    assert [round(each["bytes_per_parameter"], 1) for each in report.values()] == [16, 16, 16, 8.1, 6.1, 8]


def test_bf16_weights_are_evaluated_in_fp32(small_model):
    rounded = GPT2LMHeadModel.from_pretrained(small_model).bfloat16().float()
    blocks = torch.randint(1000, (2, 12))
    wide, narrow = (
        Training(copy.deepcopy(rounded), torch.optim.AdamW, 0.1, 3, "cpu", dtype, dtype)
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert narrow.evaluate(blocks) == wide.evaluate(blocks)


@pytest.mark.parametrize("kind", [True, "remainder"])
def test_loaded_masters_are_the_fp32_model(kind, small_model):
    model, blocks = GPT2LMHeadModel.from_pretrained(small_model), torch.randint(1000, (2, 12))
    # Large logits, so that rounding the weights shows in the loss.
    model.lm_head.weight.data *= 100
    expected = Training(model, torch.optim.AdamW, 0.1, 3, "cpu").evaluate(blocks)
    make = partial(co.AdamW, master_weights=kind, state_dtype=torch.float8_e4m3fn)
    training = Training(copy.deepcopy(model), make, 0.1, 3, "cpu", torch.bfloat16)
    training.load_masters(model)

    assert training.evaluate(blocks, masters=True) == pytest.approx(expected, abs=1e-5)
    assert training.evaluate(blocks) != pytest.approx(expected, abs=1e-4)


def test_a_nan_loss_never_agrees():
    assert outcomes.largest_gap([1.0, math.nan], [1.0, math.nan]) > outcomes.LOSS_TOLERANCE


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "missing.txt"], "cannot read --text"),
        (["--text", "short.txt"], "too few for a batch"),
        (["--model", "./empty"], "cannot load --model"),
        (["--length", "2000"], "1024 positions"),
    ],
)
def test_bad_arguments_are_explained(arguments, message, small_model, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    Path("short.txt").write_text("Too short to train on.")
    Path("empty").mkdir()

    assert finetune.main(["--model", small_model, *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("lr", ["0", "inf", "nan"])
def test_a_bad_learning_rate_is_refused(lr, capsys):
    with pytest.raises(SystemExit, match="2"):
        finetune.main(["--lr", lr])
    assert "--lr: must be positive" in capsys.readouterr().err


def test_default_text_repeats_no_paragraph():
    paragraphs = read_text(None).split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 100


def test_schedule_rises_then_falls():
    factors = [warm_up_then_cosine(step, steps=30) for step in range(31)]
    assert factors[:4] == [0.25, 0.5, 0.75, 1.0]
    assert factors[3:] == sorted(factors[3:], reverse=True)
    assert factors[-1] == 0
