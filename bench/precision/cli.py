"""Times and weighs AdamW on 16-bit weights: our storage formats beside torch, torchao and HeavyBall."""

import argparse

from tqdm import tqdm

from bench.precision.comparison import CHECK_BYTES, PrecisionResult, compare
from bench.precision.rows import PRECISION_ROWS, import_problem
from bench.shared.bandwidth import measure_bandwidth
from bench.shared.case import Case
from bench.shared.command_line import CommandLine
from bench.shared.errors import BenchError
from bench.shared.machine import describe_machine
from bench.shared.parameter_sets import PARAMETER_SETS
from bench.shared.preflight import (
    prepare_output_folder,
    require_memory,
)
from bench.shared.report import write_report
from compiled_optim.measure.table import align, format_ms, format_quartiles

# Our row, the peer that it replaces, and how many times faster it should be.
RIVALS = [
    ("master", "torch", 1.3),
    ("remainder", "torch", 1.3),
    *(
        (ours, peer, 1.0)
        for ours in ("remainder-fp8", "stochastic-fp8")
        for peer in ("torchao-8bit", "torchao-fp8")
    ),
]

LEGEND = """\
held       bytes per parameter in the weights, gradients and state, counted from the tensors
must move  bytes per parameter if each is read once and written once; beside an fp32 master the weight is only
           written. Then that traffic over the median time, as a share of the measured bandwidth
moves      the same for the passes that the row makes: scaled moments are read twice, with the gradients
peak       memory that a step takes on top of what is held, and its share of the state
error      the worst tensor's update against fp32 AdamW's, relative to the update"""


def main(argv: list[str] | None = None) -> int:
    parser = CommandLine("bench.precision", __doc__)
    add = parser.add_argument
    add("--params", choices=PARAMETER_SETS, default="gpt2")
    add(
        "--rows", choices=PRECISION_ROWS, nargs="+", metavar="ROW", help=f"any of {', '.join(PRECISION_ROWS)}"
    )
    return parser.run(run, argv)


def run(arguments: argparse.Namespace) -> None:
    case = Case("adamw", arguments.params, "bf16", arguments.device, arguments.target)
    requested = [name for name in PRECISION_ROWS if name in (arguments.rows or PRECISION_ROWS)]
    left_out = {name: problem for name in requested if (problem := import_problem(PRECISION_ROWS[name]))}
    for name, problem in left_out.items():
        print(f"{PRECISION_ROWS[name].label} is left out: {problem}")
    rows = [name for name in requested if name not in left_out]
    if not rows:
        raise BenchError("none of the rows can run")
    planned = CHECK_BYTES + sum(PRECISION_ROWS[name].planned_bytes for name in rows)
    require_memory(case, len(rows), planned * case.elements)
    prepare_output_folder(arguments.out)

    machine, bandwidth = describe_machine(case.device), measure_bandwidth(case.device)
    print(f"{machine}\n", flush=True)
    with tqdm(total=len(rows) + 1, unit="stage", leave=False, disable=None) as progress:
        results = compare(case, rows, arguments.rounds, progress)
    bandwidth = max(bandwidth, measure_bandwidth(case.device))  # A shared machine drifts.

    path = arguments.out / f"precision-{case.device}.json"
    write_report(
        path, machine=machine, bandwidth_bytes_per_s=bandwidth, case=case, rows=results, left_out=left_out
    )
    print(f"{format_results(case, results, bandwidth)}\n\n{LEGEND}\n")
    print(f"Measured bandwidth: {bandwidth / 1e9:.1f} GB/s\n")
    if rivals := format_rivals(results):
        print(f"{rivals}\n")
    print(f"Wrote {path}")


def format_results(case: Case, results: dict[str, PrecisionResult], bandwidth: float) -> str:
    def cells(result: PrecisionResult) -> list[str]:
        def traffic(moved: int | None) -> list[str]:
            if moved is None:
                return ["-", "-"]
            return [f"{moved / case.elements:.1f}", f"{moved / result.timing.median_s / bandwidth:.0%}"]

        peak = result.step_peak_bytes
        return [
            result.label,
            format_ms(result.timing.median_s),
            format_quartiles(result.timing),
            f"{result.footprint.total / case.elements:.2f}",
            *traffic(result.must_move_bytes),
            *traffic(result.moved_bytes),
            *(
                ["-", "-"]
                if peak is None
                else [f"{peak / 2**20:.1f}", f"{peak / result.footprint.state:.1%}"]
            ),
            f"{result.relative_error:.1%}",
        ]

    header = [str(case), "step ms", "quartiles", "held", "must move", "of max", "moves", "of max"]
    return align([[*header, "peak MiB", "share", "error"], *map(cells, results.values())])


def format_rivals(results: dict[str, PrecisionResult]) -> str:
    lines = []
    for ours, peer, target in RIVALS:
        if ours in results and peer in results:
            speed = results[peer].timing.median_s / results[ours].timing.median_s
            verdict = f"target {target:g}x {'met' if speed >= target else 'missed'}"
            lines.append([f"{results[ours].label} against {results[peer].label}", f"{speed:.2f}x", verdict])
    return align(lines)
