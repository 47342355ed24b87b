"""Times fp32 AdamW against its goals (fused, foreach and a device copy), and then other steps."""

import argparse
from dataclasses import dataclass
from functools import partial

import torch
from tqdm import tqdm

from bench.gpu.clipping import time_clipped_steps
from bench.gpu.events import DeviceTimer
from bench.gpu.variants import VARIANTS, StepTimes, time_variant
from bench.shared.bandwidth import BUFFER_BYTES, REPEATS
from bench.shared.case import Case
from bench.shared.command_line import CommandLine
from bench.shared.comparison import Comparison, check_fits, compare
from bench.shared.machine import describe_machine
from bench.shared.parameter_sets import PARAMETER_SETS
from bench.shared.preflight import prepare_output_folder
from bench.shared.report import write_report
from bench.shared.table import format_table
from compiled_optim.measure.table import align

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
    parser = CommandLine("bench.gpu", __doc__, lacks=("--instruction-set",))
    parser.set_defaults(rounds=50, device="cuda")
    add = parser.add_argument
    add(
        "--params",
        choices=PARAMETER_SETS,
        nargs="+",
        default=list(SPEEDUP_GOALS),
        help="the first is clipped",
    )
    add(
        "--variants",
        choices=VARIANTS,
        nargs="*",
        default=list(VARIANTS),
        help="timed on the first parameters",
    )
    return parser.run(run, argv)


def run(arguments: argparse.Namespace) -> None:
    cases = [Case("adamw", name, "fp32", arguments.device, arguments.target) for name in arguments.params]
    for case in cases:
        check_fits(case, ROWS)
    prepare_output_folder(arguments.out)
    timer = DeviceTimer(arguments.device)
    machine, bandwidth = describe_machine(arguments.device), copy_bandwidth(arguments.device, timer)
    print(f"{machine}; a copy moves {bandwidth / 1e9:.1f} GB/s\n", flush=True)

    comparisons = []
    for case in cases:
        comparisons.append(compare(case, ROWS, arguments.rounds, False, tqdm(disable=True)))
        print(f"{format_table(comparisons[-1], bandwidth)}\n", flush=True)
    clipped = time_clipped_steps(cases[0], arguments.rounds)
    goals = [
        goal
        for comparison in comparisons
        for goal in goals_of(comparison, bandwidth, arguments.rounds, timer)
    ]
    speedup = clipped["fused"].median_s / clipped["compiled"].median_s
    goals.append(Goal(f"{cases[0].params}, clip and step: speed over fused", speedup, CLIPPING_GOAL))

    path = arguments.out / f"gpu-{arguments.device}.json"
    variants: dict[str, StepTimes] = {}
    write = partial(
        write_report,
        path,
        variants=variants,
        machine=machine,
        copy_bytes_per_s=bandwidth,
        comparisons=comparisons,
        clipped=clipped,
        goals=goals,
    )
    write()
    lines = [
        [g.what, f"{g.measured:.2f}", f"{g.wanted:.2f}", "yes" if g.measured >= g.wanted else "NO"]
        for g in goals
    ]
    print(f"{align([['Goal', 'measured', 'wanted', 'met'], *lines])}\n\nWrote {path}\n", flush=True)
    # Each is added as it comes, so that a run that is cut off keeps the rest.
    for name in arguments.variants:
        times = variants[name] = time_variant(name, cases[0], arguments.rounds, DeviceTimer(arguments.device))
        whole, on_device = times.whole.median_s * 1000, times.on_device.median_s * 1000
        print(f"{cases[0].params}, {name}: {whole:.2f} ms, and {on_device:.2f} ms on the device", flush=True)
        write()


def copy_bandwidth(device: str, timer: DeviceTimer) -> float:
    """Bytes read plus bytes written per second, at best."""
    source, copy = (torch.ones(BUFFER_BYTES // 4, dtype=torch.float32, device=device) for _ in range(2))
    return 2 * BUFFER_BYTES / min(timer.seconds(lambda: copy.copy_(source)) for _ in range(REPEATS))


def goals_of(comparison: Comparison, bandwidth: float, rounds: int, timer: DeviceTimer) -> list[Goal]:
    """A speed counts the host's time, as a user's step does. A bandwidth is the kernels' alone."""
    case, (ours,) = comparison.case, [row for row in comparison.rows if row.row == "compiled"]
    name, goals = case.params, []
    if name in SPEEDUP_GOALS:
        goals.append(Goal(f"{name}: speed over fused", ours.speedup, SPEEDUP_GOALS[name]))
    if name in BANDWIDTH_GOALS:
        share = case.moved_bytes / time_variant("adamw", case, rounds, timer).on_device.median_s / bandwidth
        goals.append(Goal(f"{name}: share of a copy's bandwidth", share, BANDWIDTH_GOALS[name]))
    return goals
