"""Times optimizer steps, eager against compiled, after checking that they agree.

Without --params and --dtype it runs the headline cases: gpt2 in fp32 and bf16, and llama, resnet50, lora
and tiny in fp32. With several optimizers it runs only the first of these.
"""

import argparse
import itertools
from pathlib import Path

from tqdm import tqdm

from bench.shared.bandwidth import measure_bandwidth
from bench.shared.case import DTYPES, Case
from bench.shared.command_line import CommandLine
from bench.shared.comparison import Comparison, check_fits, compare, stage_count
from bench.shared.machine import Machine, describe_machine
from bench.shared.optimizers import OPTIMIZERS
from bench.shared.parameter_sets import PARAMETER_SETS
from bench.shared.preflight import prepare_output_folder
from bench.shared.report import write_report
from bench.shared.rows import ROWS, known_defect, select_rows
from bench.shared.table import LEGEND, format_table
from bench.step.plot import save_plot
from bench.step.summary import format_summary, summarise

HEADLINE = [
    ("gpt2", "fp32"),
    ("gpt2", "bf16"),
    *((name, "fp32") for name in ("llama", "resnet50", "lora", "tiny")),
]


def main(argv: list[str] | None = None) -> int:
    return build_parser().run(run, argv)


def build_parser() -> CommandLine:
    parser = CommandLine("bench", __doc__)
    add = parser.add_argument
    add(
        "--optimizer",
        choices=["all", *OPTIMIZERS],
        nargs="+",
        default=["adamw"],
        metavar="NAME",
        help=f"any of {', '.join(OPTIMIZERS)}, or all. sgd has momentum; the stock lion is a plain loop",
    )
    add("--params", choices=PARAMETER_SETS, nargs="+", help="parameter sets (default: all)")
    add("--dtype", choices=DTYPES, nargs="+", help="of weights, gradients and state (default: fp32)")
    add(
        "--rows",
        choices=["default", *ROWS],
        nargs="+",
        default=["default"],
        metavar="ROW",
        help=f"any of {', '.join(ROWS)}, and default: all that apply but the last five; three take minutes",
    )
    add("--no-cold-start", dest="cold_start", action="store_false", help="skip first-call time and memory")
    return parser


def select_cases(arguments: argparse.Namespace) -> list[Case]:
    optimizers = list(OPTIMIZERS if "all" in arguments.optimizer else dict.fromkeys(arguments.optimizer))
    pairs = HEADLINE if len(optimizers) == 1 else HEADLINE[:1]
    if arguments.params or arguments.dtype:
        pairs = list(itertools.product(arguments.params or PARAMETER_SETS, arguments.dtype or ["fp32"]))
    return [Case(name, *pair, arguments.device, arguments.target) for name in optimizers for pair in pairs]


def plan_rows(cases: list[Case], requested: list[str]) -> dict[Case, list[str]]:
    """A row that only some of the optimizers have, such as fused, is run for those."""
    somewhere = {name for name, row in ROWS.items() if any(map(row.supports, cases))}
    plan = {}
    for case in cases:
        own = [name for name in requested if name not in somewhere or ROWS[name].supports(case)]
        plan[case] = select_rows(case, own or requested)
    return plan


def run(arguments: argparse.Namespace) -> None:
    plan = plan_rows(select_cases(arguments), arguments.rows)
    for case, rows in plan.items():
        check_fits(case, rows)
    prepare_output_folder(arguments.out)

    machine = describe_machine(arguments.device)
    bandwidth = measure_bandwidth(arguments.device)
    print(f"{machine}\n", flush=True)

    for case, row in itertools.product(plan, ROWS):
        if defect := known_defect(case, row):
            print(f"{case}: {row!r} is not a default row, because {defect}\n")

    comparisons = []
    stages = sum(stage_count(rows, arguments.cold_start) for rows in plan.values())
    with tqdm(total=stages, unit="stage", leave=False, disable=None) as progress:
        for case, rows in plan.items():
            comparisons.append(compare(case, rows, arguments.rounds, arguments.cold_start, progress))
            bandwidth = max(bandwidth, measure_bandwidth(arguments.device))  # A shared machine drifts.
            progress.write(format_table(comparisons[-1], bandwidth) + "\n")

    print(f"{LEGEND}\n\nMeasured bandwidth: {bandwidth / 1e9:.1f} GB/s\n")
    for optimizer, own in itertools.groupby(comparisons, lambda comparison: comparison.case.optimizer):
        save(list(own), machine, bandwidth, arguments.out / f"{optimizer}-{arguments.device}")
    if standings := summarise(comparisons, bandwidth):
        print(f"\n{format_summary(standings)}")


def save(comparisons: list[Comparison], machine: Machine, bandwidth: float, stem: Path) -> None:
    json_path, plot_path = stem.with_suffix(".json"), stem.with_suffix(".png")
    write_report(
        json_path,
        machine=machine,
        bandwidth_bytes_per_s=bandwidth,
        optimizer_options=OPTIMIZERS[comparisons[0].case.optimizer].options,
        comparisons=comparisons,
        summary=summarise(comparisons, bandwidth),
    )
    save_plot(comparisons, machine, bandwidth, plot_path)
    print(f"Wrote {json_path} and {plot_path}")
