"""Times today's compiled step beside that of an earlier commit, in one process, on each instruction set."""

import argparse
import importlib
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import torch

import compiled_optim as co
from bench.shared.agreement import update_error
from bench.shared.case import Case
from bench.shared.command_line import CommandLine
from bench.shared.devices import cpu_has
from bench.shared.errors import BenchError, Disagreement
from bench.shared.machine import describe_machine
from bench.shared.optimizers import OPTIMIZERS
from bench.shared.parameter_sets import PARAMETER_SETS
from bench.shared.storage import STORAGE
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


def cases(sets: list[str]) -> dict[str, tuple[Case, dict[str, Any]]]:
    """AdamW on each set, and on the first set every other optimizer and every format."""
    found: dict[str, tuple[Case, dict[str, Any]]] = {}
    for case in [
        *(Case("adamw", params, "fp32") for params in sets),
        *(Case(name, sets[0], "fp32") for name in OPTIMIZERS),
        Case("adamw", sets[0], "bf16"),
    ]:
        found[f"{case.optimizer} {case.params} {case.dtype}"] = case, {}
    for name, options in STORAGE.items():
        found[f"adamw {sets[0]} {name}"] = Case("adamw", sets[0], "bf16" if options else "fp16"), options
    return found


def main(argv: list[str] | None = None) -> int:
    parser = CommandLine("bench.baseline", __doc__, lacks=("--device", "--target", "--out"))
    add = parser.add_argument
    add("--commit", default="eb08436")
    add("--params", nargs="+", choices=PARAMETER_SETS, default=["resnet50", "gpt2", "lora", "tiny"])
    argv = sys.argv[1:] if argv is None else argv
    status = parser.run(run, argv)
    if not status and parser.parse_args(argv).instruction_set == "native" and cpu_has("avx512_f"):
        return subprocess.call([sys.executable, "-m", "bench.baseline", *argv, "--instruction-set", "avx2"])
    return status


def run(arguments: argparse.Namespace) -> None:
    if arguments.instruction_set == "avx2":  # Early commits know no other way to narrow their kernels.
        os.environ["CXX"] = f"{os.environ.get('CXX') or 'g++'} -mno-avx512f"
    print(f"{describe_machine('cpu')}\n{'':<36}{'then ms':>9}{'now ms':>9}{'speed':>8}")
    with tempfile.TemporaryDirectory() as folder:
        libraries = {"then": load_commit(arguments.commit, Path(folder)), "now": co}
        for label, (case, options) in cases(arguments.params).items():
            if options.get("state_dtype") != torch.int8 or hasattr(libraries["then"], "Lamb"):
                print(f"{label:<36}{_compare(libraries, case, options, arguments.rounds)}", flush=True)


def _compare(libraries: dict[str, Any], case: Case, options: dict[str, Any], rounds: int | None) -> str:
    spec, weights, gradients = OPTIMIZERS[case.optimizer], random_weights(case), list(random_gradients(case))
    optimizers, params = {}, {}
    for name, library in libraries.items():
        params[name] = as_parameters(weights, gradients)
        optimizer = getattr(library, spec.stock_class.__name__)(params[name], **spec.options, **options)
        optimizers[name] = library.compile_step(optimizer, strict=True)
        for _ in range(2):
            optimizer.step()
    if not update_error(params["now"][0], params["then"][0].detach().float(), weights[0].float()) < 0.01:
        raise Disagreement(f"{case}: the two commits take different steps")
    # Both step the same tensors. Where those happen to lie in memory moves a step's time by up to 6%.
    optimizers["now"].param_groups[0]["params"] = params["then"]
    optimizers["now"].state = optimizers["then"].state
    steps = {name: optimizer.step for name, optimizer in optimizers.items()}
    timings = time_interleaved(steps, case.device, lambda: flip(gradients), rounds, share_tensors=True)
    then, now = timings.values()
    known_to = uncertainty([then.samples_s, now.samples_s])
    times = f"{format_ms(then.median_s):>9}{format_ms(now.median_s):>9}"
    return f"{times}{then.median_s / now.median_s:>7.2f}x ±{known_to:.0%}"
