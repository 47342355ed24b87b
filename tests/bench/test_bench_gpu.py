import json
import subprocess
import sys

import pytest
import torch

from bench.gpu import cli, clipping, events
from bench.shared.case import Case
from bench.shared.errors import BenchError, Disagreement
from tests.support.folders import CHECKOUT


def test_the_gpu_benchmark_runs_on_a_cpu(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cli, "BUFFER_BYTES", 1 << 20)
    monkeypatch.setitem(cli.BANDWIDTH_GOALS, "lora", 0.85)
    choices = ["--device", "cpu", "--params", "lora", "--variants", "adamw", "--rounds", "2"]
    assert cli.main([*choices, "--out", str(tmp_path)]) == 0
    report = json.loads((tmp_path / "gpu-cpu.json").read_text())
    assert [row["row"] for row in report["comparisons"][0]["rows"]] == cli.ROWS
    assert [goal["wanted"] for goal in report["goals"]] == [2.0, 0.85, 1.3]
    assert report["variants"]["adamw"]["on_device"]["median_s"] > 0
    assert "clip and step" in capsys.readouterr().out


class Clocks:
    """A host and a device that runs behind it, in milliseconds. It also stands in for `torch.cuda`."""

    def __init__(self):
        self.host = self.device = 0.0

    def launch(self, on_host, on_device):
        self.host += on_host
        self.device = max(self.device, self.host) + on_device

    def neg_(self):
        self.launch(0.01, 0.3)

    def Event(self, enable_timing):
        return Event(self)


class Event:
    def __init__(self, clocks):
        self._clocks = clocks

    def record(self):
        self._clocks.launch(0.01, 0)
        self.time = self._clocks.device

    def query(self):
        return self._clocks.host >= self.time

    def synchronize(self):
        self._clocks.host = max(self._clocks.host, self.time)

    def elapsed_time(self, end):
        assert end.query()
        return end.time - self.time


def test_device_time_leaves_the_hosts_out(monkeypatch):
    clocks = Clocks()
    monkeypatch.setattr(torch, "get_device_module", lambda device: clocks)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: clocks)
    timer = events.DeviceTimer("cuda")
    for on_host in (0.5, 30):
        assert timer.seconds(lambda ms=on_host: clocks.launch(ms, 1.15)) == pytest.approx(1.15e-3)
    with pytest.raises(BenchError, match="never got ahead"):
        timer.seconds(lambda: clocks.launch(clocks.device - clocks.host, 1.15))


_CUT_OFF = """
import os, signal, time

def test_that_fails():
    assert 6 * 7 == 41

def test_that_outlasts_the_limit():
    os.kill(os.getppid(), signal.SIGALRM)  # To `timeout`, the time is now up.
    time.sleep(60)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU timeout")
def test_make_gpu_reports_failures_when_it_is_cut_off(tmp_path, monkeypatch):
    (tests := tmp_path / "test_cut_off.py").write_text(_CUT_OFF)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    settings = f"PYTHON={sys.executable}", f"GPU_TESTS={tests}", "BENCH_SECONDS=0.1"
    result = subprocess.run(["make", "gpu", *settings], cwd=CHECKOUT, capture_output=True, text=True)
    assert result.returncode and "assert (6 * 7) == 41" in result.stdout and "1 failed" in result.stdout


def test_a_step_that_does_not_clip_is_not_timed(monkeypatch):
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *_: None)
    with pytest.raises(Disagreement):
        clipping.time_clipped_steps(Case("adamw", "lora", "fp32"), 2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_fails(capsys):
    assert cli.main([]) == 2 and "no such device" in capsys.readouterr().err
