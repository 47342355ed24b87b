"""Times today's steps beside that of an earlier commit, in one process, on each instruction set."""

import argparse
import importlib
import io
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import compiled_optim as co
from bench.baseline.rows import Row, compiled, rows
from bench.shared.agreement import update_error
from bench.shared.command_line import CommandLine
from bench.shared.devices import cpu_has
from bench.shared.errors import BenchError, Disagreement
from bench.shared.machine import describe_machine
from bench.shared.parameter_sets import PARAMETER_SETS
from bench.shared.tensors import as_parameters, flip, random_gradients, random_weights
from compiled_optim.measure.table import format_ms
from compiled_optim.measure.timing import time_interleaved, uncertainty

_NAME = "compiled_optim_then"
_CHECKOUT = Path(__file__).parents[2]


def load_commit(commit: str, folder: Path) -> Any:
    """The package as it was, under another name, so that its modules and ops do not meet today's."""
    command = ["git", "archive", "--end-of-options", commit, "compiled_optim", "passes"]
    done = subprocess.run(command, cwd=_CHECKOUT, capture_output=True)
    if done.returncode:
        raise BenchError(f"git cannot give {commit!r}: {done.stderr.decode(errors='replace').strip()}")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            path = folder / _NAME / member.name.removeprefix("compiled_optim/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read().replace(b"compiled_optim", _NAME.encode()))  # type: ignore[union-attr]
    sys.path.insert(0, str(folder))
    return importlib.import_module(_NAME)


def main(argv: list[str] | None = None) -> int:
    parser = CommandLine("bench.baseline", __doc__, lacks=("--device", "--target", "--out"))
    add = parser.add_argument
    add("--commit", default="abf7f88", help="this one or a later one")
    add("--params", nargs="+", choices=PARAMETER_SETS, default=["resnet50", "gpt2", "lora", "tiny"])
    add("--only", nargs="+", default=[""], metavar="WORD", help="only rows whose label has one of these")
    argv = sys.argv[1:] if argv is None else argv
    status = parser.run(run, argv)
    if not status and parser.parse_args(argv).instruction_set == "native" and cpu_has("avx512_f"):
        return subprocess.call([sys.executable, "-m", "bench.baseline", *argv, "--instruction-set", "avx2"])
    return status


def run(arguments: argparse.Namespace) -> None:
    print(f"{describe_machine('cpu')}\n{'':<36}{'then ms':>9}{'now ms':>9}{'speed':>8}")
    with tempfile.TemporaryDirectory() as folder:
        libraries = {"then": load_commit(arguments.commit, Path(folder)), "now": co}
        for row in rows(arguments.params):
            if any(word in row.label for word in arguments.only):
                print(f"{row.label:<36}{_compare(libraries, row, arguments.rounds)}", flush=True)


def _compare(libraries: dict[str, Any], row: Row, rounds: int | None) -> str:
    weights, gradients = random_weights(row.case), list(random_gradients(row.case))
    params = {name: as_parameters(weights, gradients) for name in libraries}
    optimizers = {name: row.optimizer(library, params[name]) for name, library in libraries.items()}
    steps = {name: row.way(library, optimizers[name]) for name, library in libraries.items()}
    for step in [*steps.values()] * 2:
        step()
    error = update_error(params["now"][0], params["then"][0].detach().float(), weights[0].float())
    if not error < row.bound:
        raise Disagreement(f"{row.label}: the two commits' updates are {error:.2g} apart")
    if share_tensors := row.way is compiled:  # Where tensors lie in memory moves a step's time by up to 6%.
        optimizers["now"].param_groups[0]["params"] = params["then"]
        optimizers["now"].state = optimizers["then"].state
    importlib.import_module(f"{_NAME}.step.native_scan").loading().result()  # Its build would take a core.
    timings = time_interleaved(steps, row.case.device, lambda: flip(gradients), rounds, share_tensors)
    then, now = timings.values()
    known_to = uncertainty([then.samples_s, now.samples_s])
    times = f"{format_ms(then.median_s):>9}{format_ms(now.median_s):>9}"
    return f"{times}{then.median_s / now.median_s:>7.2f}x ±{known_to:.0%}"
