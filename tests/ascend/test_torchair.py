"""Run everything under cases/ in one child process, so that torchair never enters this one."""

import os
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.ascend.fetch_torchair import CHECKOUT, TORCH, VERSION

TIMEOUT_SECONDS = 1200


def run_cases(log, report):
    """Return the child's exit status, or None if it ran out of time."""
    # Options meant for the outer run, such as -k or -n, must not reach the child.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "tests.ascend.run", "-v", "-p", "no:cacheprovider", "--junitxml", report]
    with log.open("w") as output:
        child = subprocess.Popen(
            command, cwd=CHECKOUT, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        return child.wait(TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if child.poll() is None:
            # torchair's handler survives SIGTERM, and the child may have started compilers of its own.
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def count_executed(report):
    if not report.exists():
        return 0
    return sum(case.find("skipped") is None for case in ElementTree.parse(report).iter("testcase"))


@pytest.mark.skipif(VERSION is None, reason=f"torch_npu has no release for torch {TORCH}")
def test_cases_pass_through_torchair(tmp_path):
    log, report = tmp_path / "output.txt", tmp_path / "report.xml"
    status = run_cases(log, report)
    if status is None:
        problem = f"were killed after {TIMEOUT_SECONDS} s"
    elif status != 0:
        problem = f"exited with status {status}"
    elif count_executed(report) == 0:
        problem = "ran no test"
    else:
        return
    pytest.fail(f"The torchair cases {problem}:\n{log.read_text(errors='replace')}", pytrace=False)
