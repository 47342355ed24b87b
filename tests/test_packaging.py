"""Each way to install gives a whole package, which runs the README's first example outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.documented import ROOT, examples
from tests.support.slow import slowly

CHECK = """
import importlib.metadata, sys
report = co.explain(opt)
assert [bucket.target for bucket in report.buckets] == ["cpu"] and not report.fallbacks, report

# The checkout may be installed as well, and must not supply what the package lacks.
(site,) = sys.argv[1:]
named = [module for name, module in sys.modules.items() if name.startswith("compiled_optim")]
files = [module.__file__ for module in named if not module.__name__.startswith("torch.optim.")]
assert all(file.startswith(site) for file in files), files
(package,) = importlib.metadata.distributions(name="compiled_optim", path=[site])
(backend,) = package.entry_points.select(group="torch_dynamo_backends", name="compiled_optim")
assert callable(backend.load())
"""


def run(*command, cwd, **variables):
    # Neither the user's git settings nor a git hook that runs the tests may reach the temporary repository.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment.update(GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM="1", **variables)
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The files as they are now, committed or not, with the folders that must stay out of the package."""
    copy = tmp_path_factory.mktemp("source")
    for folder in ("compiled_optim", "passes", "bench", "tests"):
        shutil.copytree(
            ROOT / folder, copy / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def built(source, folder, kind):
    copy = shutil.copytree(source, folder / "source", symlinks=True)
    run(sys.executable, "-m", "build", "--no-isolation", kind, "--outdir", folder / "dist", cwd=copy)
    (archive,) = (folder / "dist").iterdir()
    return archive


def wheel(source, folder):
    return built(source, folder, "--wheel")


def sdist(source, folder):
    return built(source, folder, "--sdist")


def git_repository(source, folder):
    copy = shutil.copytree(source, folder / "source", symlinks=True)
    run("git", "init", cwd=copy)
    run("git", "add", "--all", cwd=copy)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "commit",
        "-m",
        "All",
        cwd=copy,
    )
    return f"git+{copy.as_uri()}"


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("package", [wheel, slowly(sdist), slowly(git_repository)])
def test_installs_and_runs_the_first_example(package, source, tmp_path):
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    elsewhere.mkdir()
    offline = (
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--no-cache-dir",
        "--disable-pip-version-check",
    )
    install = ("install", *offline, "--no-compile", "--target", site, package(source, tmp_path))
    run(sys.executable, "-m", "pip", *install, cwd=elsewhere)
    shutil.rmtree(tmp_path / "source")

    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["compiled_optim"]
    expected = files_in(source / "compiled_optim") | {"passes" / path for path in files_in(source / "passes")}
    assert files_in(site / "compiled_optim") == expected | {Path("py.typed")}
    run(sys.executable, "-c", examples("README.md")[0] + CHECK, site, cwd=elsewhere, PYTHONPATH=str(site))
