"""`bench.offload`, on a few tensors. Its rows for DeepSpeed run with that framework's tests."""

import json

import torch

from bench.offload import cli
from bench.shared.parameter_sets import PARAMETER_SETS


def test_it_checks_agreement_and_then_times(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(PARAMETER_SETS, "tiny", [(64,), (16, 40)])
    arguments = ["--params", "tiny", "--rounds", "2", "--out", str(tmp_path), "--only"]
    assert cli.main([*arguments, "fsdp", "int8", "per-tensor"]) == 0
    results = json.loads((tmp_path / "offload-cpu.json").read_text())["results"]
    assert [len(row["ours"]["samples_s"]) for row in results.values()] == [2, 2, 2]
    assert results["int8"]["remark"] == "8.1 bytes against 16.0 bytes"

    monkeypatch.setattr(
        torch.nn.utils, "clip_grad_norm_", lambda params, _: [p.grad.mul_(1e-6) for p in params]
    )
    assert cli.main([*arguments, "fsdp"]) == 1
    assert "our update is" in capsys.readouterr().err
