"""AdamW's fixed costs: host time per tensor, and the first step of a new process with a warm kernel cache."""

import argparse
import statistics
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from bench.case import Case
from bench.cold_start import measure_cold_start
from bench.comparison import Comparison, compare, stage_count
from bench.devices import DEVICES, open_device, seconds_taken
from bench.errors import exit_status
from bench.fresh_process import run_in_fresh_process
from bench.machine import describe_machine
from bench.optimizers import OPTIMIZERS
from bench.parameter_sets import PARAMETER_SETS
from bench.preflight import TARGETS, at_least, prepare_output_folder, require_compiling_enabled
from bench.progress import stage
from bench.report import write_report
from bench.table import align, format_ms
from bench.tensors import random_weights

HOST_ROWS = ["foreach", "fused", "compiled"]


@dataclass(frozen=True)
class WarmStart:
    """Each from a process of its own. All but `empty_cache_s` are medians."""

    empty_cache_s: float
    ours_s: float
    fused_s: float
    allocation_s: float


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.overhead", description=__doc__)
    add = parser.add_argument
    add("--params", choices=PARAMETER_SETS, nargs="+", default=["gpt2", "lora"], help="for the first step")
    add("--repeats", type=at_least(1), default=3, help="new processes per first-step figure")
    add("--rounds", type=at_least(2), help="timed steps per row, for the host time")
    add("--device", choices=DEVICES, default="cpu")
    add("--target", choices=TARGETS, default="auto")
    add("--out", type=Path, default=Path("bench-results"), help="folder for the JSON")
    arguments = parser.parse_args(argv)
    return exit_status("bench.overhead", lambda: run(arguments))


def run(arguments: argparse.Namespace) -> None:
    require_compiling_enabled()
    open_device(arguments.device)
    prepare_output_folder(arguments.out)
    machine = describe_machine(arguments.device)
    print(f"{machine}\n", flush=True)

    case_of = partial(Case, "adamw", dtype="fp32", device=arguments.device, target=arguments.target)
    starts = {}
    stages = stage_count(HOST_ROWS, cold_start=False) + len(arguments.params)
    with tqdm(total=stages, unit="stage", leave=False, disable=None) as progress:
        host = compare(case_of("specks"), HOST_ROWS, arguments.rounds, False, progress)
        for params in arguments.params:
            with stage(progress, f"first steps on {params}"):
                starts[params] = measure_warm_start(case_of(params), arguments.repeats)

    path = arguments.out / f"overhead-{arguments.device}.json"
    write_report(path, machine=machine, host=host, first_step=starts)
    print(f"{format_host_time(host)}\n\n{format_warm_starts(starts)}\n\nWrote {path}")


def measure_warm_start(case: Case, repeats: int) -> WarmStart:
    with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as caches:
        filling = measure_cold_start(case, "compiled", caches).first_call_s
        samples = [
            (
                measure_cold_start(case, "compiled", caches).first_call_s,
                measure_cold_start(case, "fused").first_call_s,
                run_in_fresh_process(partial(_allocation_seconds, case)),
            )
            for _ in range(repeats)
        ]
    return WarmStart(filling, *map(statistics.median, zip(*samples, strict=True)))


def _allocation_seconds(case: Case) -> float:
    open_device(case.device)
    weights, keys = random_weights(case), OPTIMIZERS[case.optimizer].state_keys
    # Held beyond the timing, so that freeing it does not count.
    state: list[torch.Tensor] = []
    return seconds_taken(
        lambda: state.extend(torch.zeros_like(w) for w in weights for _ in keys), case.device
    )


def format_host_time(host: Comparison) -> str:
    tensors = len(host.case.shapes)
    title = f"Host time: {tensors:,} tensors of {host.case.elements // tensors} elements"
    lines = [
        [row.label, f"{row.timing.median_s / tensors * 1e6:.2f}", f"{row.speedup:.2f}x"] for row in host.rows
    ]
    return align([[title, "microseconds per tensor", f"vs {host.baseline}"], *lines])


def format_warm_starts(starts: dict[str, WarmStart]) -> str:
    header = ["First step, ms", "allocating state", "ours, warm cache", "beyond allocating"]
    lines = [[*header, "torch fused", "beyond allocating", "ours, empty cache"]]
    for params, start in starts.items():
        beyond = [start.ours_s - start.allocation_s, start.fused_s - start.allocation_s]
        seconds = [start.allocation_s, start.ours_s, beyond[0], start.fused_s, beyond[1], start.empty_cache_s]
        lines.append([params, *map(format_ms, seconds)])
    return align(lines)


if __name__ == "__main__":
    sys.exit(main())
