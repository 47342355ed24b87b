import json

import pytest
import torch

from bench.gpu import cli, clipping
from bench.shared.case import Case
from bench.shared.errors import Disagreement


def test_the_gpu_benchmark_runs_on_a_cpu(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cli, "BUFFER_BYTES", 1 << 20)
    assert cli.main(["--device", "cpu", "--params", "lora", "--rounds", "2", "--out", str(tmp_path)]) == 0
    report = json.loads((tmp_path / "gpu-cpu.json").read_text())
    assert [row["row"] for row in report["comparisons"][0]["rows"]] == cli.ROWS
    assert [goal["wanted"] for goal in report["goals"]] == [2.0, 1.3]
    assert "clip and step" in capsys.readouterr().out


def test_a_step_that_does_not_clip_is_not_timed(monkeypatch):
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *_: None)
    with pytest.raises(Disagreement):
        clipping.time_clipped_steps(Case("adamw", "lora", "fp32"), 2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_fails(capsys):
    assert cli.main([]) == 2 and "no such device" in capsys.readouterr().err
