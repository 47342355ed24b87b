import re
import subprocess
import sys

import pytest
import torch

import compiled_optim as co
from compiled_optim import doctor
from compiled_optim.measure import routes, training
from compiled_optim.targets.base import Launch
from compiled_optim.targets.inductor import InductorTarget
from tests.support.slow import slow
from tests.support.twins import parameters

no_torchair = pytest.mark.skipif(doctor._version("torch_npu") != "not installed", reason="torchair is here")


@no_torchair
def test_command_line():
    done = subprocess.run([sys.executable, "-m", "compiled_optim", "doctor"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for line in (
        r"torch 2\.",
        r"cpu +cpu +ok",
        r"inductor +cpu +ok",
        r"triton +(cpu +unavailable.*Triton|cuda +ok)",
        r"ascend +cpu +unavailable.*pip install",
    ):
        assert re.search(f"^{line}", done.stdout, re.MULTILINE), done.stdout


@pytest.mark.parametrize("value", [0.0, float("nan")])
def test_a_wrong_target_fails(value, monkeypatch, capsys):
    monkeypatch.setattr(InductorTarget, "prepare", lambda _, b: Launch(lambda: b.columns[0][0].fill_(value)))
    assert doctor.doctor() == 1
    assert re.search(r"inductor +cpu +MISMATCH", capsys.readouterr().out)


@no_torchair
def test_ascend_without_torchair_says_what_to_install():
    with pytest.raises(ImportError, match="pip install the torch_npu"):
        co.compile_step(co.SGD(parameters()), "ascend")


def test_import_leaves_torchair_and_torch_npu_alone(tmp_path):
    for name in ("torchair", "torch_npu"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(__name__ + ' was imported')")
    done = subprocess.run([sys.executable, "-c", "import compiled_optim"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("is_right", [True, False])
def test_the_report_checks_and_times_each_route(is_right, monkeypatch, capsys):
    monkeypatch.setattr(routes, "SHAPES", [(40, 30), (7,)])
    monkeypatch.setattr(training, "training_error", lambda *_: 0.0)  # Inductor would take long over it.
    monkeypatch.setattr(doctor, "_targets", lambda: [("cpu", "cpu")])
    monkeypatch.setattr(routes, "targets_for", lambda device: ["cpu" if is_right else "inductor"])
    monkeypatch.setattr(InductorTarget, "prepare", lambda _, bucket: Launch(lambda: None))
    monkeypatch.setattr(InductorTarget, "takes_whole_updates", True)
    assert doctor.doctor(report=True) == (not is_right)
    rows = re.findall(
        r"^\| .* \| (ok|MISMATCH) \S+ \| [\d.]+ \| ([\d.]*) \|", capsys.readouterr().out, re.MULTILINE
    )
    assert [check for check, _ in rows] == ["ok" if is_right else "MISMATCH"] * len(routes.CASES)
    assert [bool(peer) for _, peer in rows] == ["Lamb" not in label for label in routes.CASES]


@pytest.mark.parametrize("good_steps", [None, 0, 2], ids=["when made", "at once", "while timed"])
def test_a_peers_error_is_shown_as_the_peers(good_steps, monkeypatch):
    class Failing:
        def __init__(self, params, **settings):
            self.steps_left = good_steps + 0

        def step(self):
            self.steps_left -= 1
            if self.steps_left < 0:
                raise TypeError("no | such kernel")

    monkeypatch.setattr(routes, "SHAPES", [(7,)])
    monkeypatch.setattr(torch.optim, "AdamW", Failing)
    _, _, route, check, ours, peer, _ = next(routes.report_rows("cpu"))
    assert route == "cpu" and check.startswith("ok") and float(ours) > 0
    assert peer.startswith("it failed: TypeError") and "|" not in peer


@slow
def test_the_report_trains_a_model_on_the_cpu(monkeypatch):
    monkeypatch.setattr(routes, "CASES", {})
    ((label, _, _, check, *_),) = routes.report_rows("cpu")
    assert label == routes.TRAINING and check.startswith("ok")
