import os
import subprocess
import sys
from xml.etree import ElementTree

from compiled_optim.state.stock import RULES
from tests.support.documented import ROOT


def test_torchs_own_table_of_inputs(tmp_path):
    # Options meant for the outer run, such as -k or -n, must not reach the child.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    options = ["-q", "-p", "no:cacheprovider", "--junitxml", tmp_path / "report.xml"]
    command = [sys.executable, "-m", "pytest", *options, "tests/optim/optim_db_cases.py"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    cases = ElementTree.parse(tmp_path / "report.xml").iter("testcase")
    passed = {case.get("name") for case in cases if case.find("skipped") is None}
    compared = {f"test_every_configuration_equals_torch[torch.float32-{cls.__name__}]" for cls in RULES}
    assert compared - passed == set()
