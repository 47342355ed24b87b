"""Times optimizer steps, eager against compiled, after checking that they agree.

Without --params and --dtype it runs the headline cases: gpt2 in fp32 and bf16, lora and tiny in fp32.
"""

import argparse
import itertools
import json
from dataclasses import asdict
from pathlib import Path

from tqdm import tqdm

from bench.bandwidth import measure_bandwidth
from bench.case import DTYPES, Case
from bench.comparison import check_fits, compare, stage_count
from bench.devices import DEVICES, open_device
from bench.errors import exit_status
from bench.machine import describe_machine
from bench.optimizers import OPTIMIZERS
from bench.parameter_sets import PARAMETER_SETS
from bench.plot import save_plot
from bench.preflight import TARGETS, at_least, prepare_output_folder, require_compiling_enabled
from bench.rows import ROWS, known_defect, select_rows
from bench.table import LEGEND, format_table

HEADLINE = [("gpt2", "fp32"), ("gpt2", "bf16"), ("lora", "fp32"), ("tiny", "fp32")]


def main(argv: list[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    return exit_status("bench", lambda: run(arguments))


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--optimizer", choices=OPTIMIZERS, default="adamw", help="sgd has momentum; lion is a plain loop")
    add("--params", choices=PARAMETER_SETS, nargs="+", help="parameter sets (default: all)")
    add("--dtype", choices=DTYPES, nargs="+", help="of weights, gradients and state (default: fp32)")
    add("--device", choices=DEVICES, default="cpu")
    add("--target", choices=TARGETS, default="auto", help="for the compiled and backend rows")
    add(
        "--rows",
        choices=["default", *ROWS],
        nargs="+",
        default=["default"],
        metavar="ROW",
        help=f"any of {', '.join(ROWS)}, and default: all that apply but the last two, which take minutes",
    )
    add("--rounds", type=at_least(2), help="timed steps per row (default: more for quicker steps)")
    add("--no-cold-start", dest="cold_start", action="store_false", help="skip first-call time and memory")
    add("--out", type=Path, default=Path("bench-results"), help="folder for the JSON and the plot")
    return parser


def select_cases(arguments: argparse.Namespace) -> list[Case]:
    pairs = HEADLINE
    if arguments.params or arguments.dtype:
        pairs = list(itertools.product(arguments.params or PARAMETER_SETS, arguments.dtype or ["fp32"]))
    return [Case(arguments.optimizer, *pair, arguments.device, arguments.target) for pair in pairs]


def run(arguments: argparse.Namespace) -> None:
    require_compiling_enabled()
    open_device(arguments.device)
    plan = {case: select_rows(case, arguments.rows) for case in select_cases(arguments)}
    for case, rows in plan.items():
        check_fits(case, rows)
    prepare_output_folder(arguments.out)

    machine = describe_machine(arguments.device)
    bandwidth = measure_bandwidth(arguments.device)
    print(f"{machine}; measured bandwidth {bandwidth / 1e9:.1f} GB/s\n", flush=True)

    for case, row in itertools.product(plan, ROWS):
        if defect := known_defect(case, row):
            print(f"{case}: {row!r} is not a default row, because {defect}\n")

    comparisons = []
    stages = sum(stage_count(rows, arguments.cold_start) for rows in plan.values())
    with tqdm(total=stages, unit="stage", leave=False, disable=None) as progress:
        for case, rows in plan.items():
            comparisons.append(compare(case, rows, arguments.rounds, arguments.cold_start, progress))
            progress.write(format_table(comparisons[-1], bandwidth) + "\n")

    stem = arguments.out / f"{arguments.optimizer}-{arguments.device}"
    json_path, plot_path = stem.with_suffix(".json"), stem.with_suffix(".png")
    report = {
        "machine": asdict(machine),
        "bandwidth_bytes_per_s": bandwidth,
        "optimizer_options": OPTIMIZERS[arguments.optimizer].options,
        "comparisons": [asdict(comparison) for comparison in comparisons],
    }
    json_path.write_text(json.dumps(report, indent=2) + "\n")
    save_plot(comparisons, machine, bandwidth, plot_path)
    print(f"{LEGEND}\n\nWrote {json_path} and {plot_path}")
