import os
import subprocess
import sys

from tests.support.documented import ROOT


def test_torchs_own_table_of_inputs():
    # Options meant for the outer run, such as -k or -n, must not reach the child.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "tests/optim/optim_db_cases.py",
    ]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
