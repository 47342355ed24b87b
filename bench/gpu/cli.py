"""Times fp32 AdamW against fused, foreach and a device copy, and says which goals are met."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm import tqdm

from bench.gpu.clipping import time_clipped_steps
from bench.shared.bandwidth import BUFFER_BYTES, REPEATS
from bench.shared.case import Case
from bench.shared.comparison import Comparison, check_fits, compare
from bench.shared.devices import DEVICES, open_device
from bench.shared.errors import exit_status
from bench.shared.machine import describe_machine
from bench.shared.parameter_sets import PARAMETER_SETS
from bench.shared.preflight import TARGETS, at_least, prepare_output_folder, require_compiling_enabled
from bench.shared.report import write_report
from bench.shared.table import format_table
from compiled_optim.measure.table import align
from compiled_optim.measure.timing import seconds_taken

ROWS = ["foreach", "fused", "compiled"]
SPEEDUP_GOALS = {"gpt2": 1.0, "llama": 1.0, "lora": 2.0, "tiny": 2.0}
BANDWIDTH_GOALS = {"gpt2": 0.85, "llama": 0.85}
CLIPPING_GOAL = 1.3


@dataclass(frozen=True)
class Goal:
    what: str
    measured: float
    wanted: float


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    add = parser.add_argument
    add(
        "--params",
        choices=PARAMETER_SETS,
        nargs="+",
        default=list(SPEEDUP_GOALS),
        help="the first is clipped",
    )
    add("--rounds", type=at_least(2), default=50, help="timed steps per row")
    add("--device", choices=DEVICES, default="cuda")
    add("--target", choices=TARGETS, default="auto")
    add("--out", type=Path, default=Path("bench-results"), help="folder for the JSON")
    arguments = parser.parse_args(argv)
    return exit_status("bench.gpu", lambda: run(arguments))


def run(arguments: argparse.Namespace) -> None:
    require_compiling_enabled()
    open_device(arguments.device)
    cases = [Case("adamw", name, "fp32", arguments.device, arguments.target) for name in arguments.params]
    for case in cases:
        check_fits(case, ROWS)
    prepare_output_folder(arguments.out)
    machine, bandwidth = describe_machine(arguments.device), copy_bandwidth(arguments.device)
    print(f"{machine}; a copy moves {bandwidth / 1e9:.1f} GB/s\n", flush=True)

    comparisons = []
    for case in cases:
        comparisons.append(compare(case, ROWS, arguments.rounds, False, tqdm(disable=True)))
        print(f"{format_table(comparisons[-1], bandwidth)}\n", flush=True)
    clipped = time_clipped_steps(cases[0], arguments.rounds)
    goals = [goal for comparison in comparisons for goal in goals_of(comparison, bandwidth)]
    speedup = clipped["fused"].median_s / clipped["compiled"].median_s
    goals.append(Goal(f"{cases[0].params}, clip and step: speed over fused", speedup, CLIPPING_GOAL))

    path = arguments.out / f"gpu-{arguments.device}.json"
    write_report(
        path,
        machine=machine,
        copy_bytes_per_s=bandwidth,
        comparisons=comparisons,
        clipped=clipped,
        goals=goals,
    )
    lines = [
        [g.what, f"{g.measured:.2f}", f"{g.wanted:.2f}", "yes" if g.measured >= g.wanted else "NO"]
        for g in goals
    ]
    print(f"{align([['Goal', 'measured', 'wanted', 'met'], *lines])}\n\nWrote {path}")


def copy_bandwidth(device: str) -> float:
    """Bytes read plus bytes written per second, at best."""
    source, copy = (torch.ones(BUFFER_BYTES // 4, dtype=torch.float32, device=device) for _ in range(2))
    return 2 * BUFFER_BYTES / min(seconds_taken(lambda: copy.copy_(source), device) for _ in range(REPEATS))


def goals_of(comparison: Comparison, bandwidth: float) -> list[Goal]:
    name, (ours,) = comparison.case.params, [row for row in comparison.rows if row.row == "compiled"]
    figures = (
        ("speed over fused", ours.speedup, SPEEDUP_GOALS),
        ("share of a copy's bandwidth", ours.bytes_per_s / bandwidth, BANDWIDTH_GOALS),
    )
    return [Goal(f"{name}: {what}", value, wanted[name]) for what, value, wanted in figures if name in wanted]
