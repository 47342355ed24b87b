import re
import subprocess
import sys

import pytest

import compiled_optim as co
from compiled_optim import doctor
from compiled_optim.measure import routes
from compiled_optim.targets.base import Launch
from compiled_optim.targets.inductor import InductorTarget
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
    monkeypatch.setattr(doctor, "_targets", lambda: [("cpu", "cpu")])
    monkeypatch.setattr(routes, "targets_for", lambda device: ["cpu" if is_right else "inductor"])
    monkeypatch.setattr(InductorTarget, "prepare", lambda _, bucket: Launch(lambda: None))
    assert doctor.doctor(report=True) == (not is_right)
    rows = re.findall(
        r"^\| .* \| (ok|MISMATCH) \S+ \| [\d.]+ \| [\d.]+ \|", capsys.readouterr().out, re.MULTILINE
    )
    assert rows == ["ok" if is_right else "MISMATCH"] * len(routes.CASES)
