"""Reports each test under cases/ as an item. A child runs them, so that torchair stays out of here."""

import ast
import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.ascend.fetch_torchair import CHECKOUT, TORCH, VERSION
from tests.support.slow import EVERYTHING

TIMEOUT_SECONDS = 3600 if EVERYTHING else 1200
HERE = Path(__file__)
CASES = [
    pytest.param(file, node.name, id=f"{file.stem}.{node.name}")
    for file in sorted(HERE.with_name("cases").glob("test_*.py"))
    for node in ast.parse(file.read_text()).body
    if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
]


def run_cases(files, log, report):
    """Return the child's exit status, or None if it ran out of time."""
    # Options meant for the outer run, such as -k or -n, must not reach the child.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [
        sys.executable,
        "-m",
        "tests.ascend.run",
        "-v",
        "-p",
        "no:cacheprovider",
        "--junitxml",
        report,
        *files,
    ]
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


@pytest.fixture(scope="session")
def results(request):
    """The selected files' cases, and the output. Whichever test process asks first runs them.

    One child runs them all, so that they share its imports and the kernels that it has traced.
    """
    items = (item for item in request.session.items if item.path == HERE)
    files = sorted({item.callspec.params["file"] for item in items})
    log = Path(os.environ["COMPILED_OPTIM_TEST_CACHES"], "torchair.txt")
    report = log.with_suffix(".xml")
    with log.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # 1 means that some tests failed, which their own items report.
        if not log.exists() and (status := run_cases(files, log, report)) not in (0, 1):
            report.unlink(missing_ok=True)
            log.write_text(f"{log.read_text(errors='replace')}\nExit status (None is a timeout): {status}")
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    return cases, log.read_text(errors="replace")


@pytest.mark.skipif(VERSION is None, reason=f"torch_npu has no release for torch {TORCH}")
@pytest.mark.parametrize(("file", "name"), CASES)
def test_through_torchair(file, name, results):
    cases, output = results
    in_file = (case for case in cases if case.get("classname").rpartition(".")[2] == file.stem)
    own = [case for case in in_file if case.get("name").partition("[")[0] == name]
    if not own:
        pytest.fail(f"It did not run:\n{output[-10_000:]}", pytrace=False)
    faults = [f"{case.get('name')}\n{f.text}" for case in own for f in case if f.tag in ("failure", "error")]
    if faults:
        pytest.fail("\n\n".join(faults), pytrace=False)
    if all(case.find("skipped") is not None for case in own):
        pytest.skip(own[0].find("skipped").get("message"))
