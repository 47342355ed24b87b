"""AdamW's fixed costs: host time per tensor, and the first step of a new process with a warm kernel cache."""

import argparse
import statistics
import tempfile
from dataclasses import astuple, dataclass
from functools import partial

from tqdm import tqdm

from bench.overhead.variants import time_variants
from bench.shared.case import Case
from bench.shared.cold_start import measure_cold_start
from bench.shared.command_line import CommandLine
from bench.shared.comparison import Comparison, compare, stage_count
from bench.shared.machine import describe_machine
from bench.shared.parameter_sets import PARAMETER_SETS
from bench.shared.preflight import at_least, prepare_output_folder
from bench.shared.progress import stage
from bench.shared.report import write_report
from compiled_optim.measure.table import align, format_ms
from compiled_optim.measure.timing import Timing

HOST_ROWS = ["foreach", "fused", "compiled"]


@dataclass(frozen=True)
class WarmStart:
    """Seconds beyond allocating the state, each from a new process. The last two are medians."""

    empty_cache_s: float
    ours_s: float
    fused_s: float


def main(argv: list[str] | None = None) -> int:
    parser = CommandLine("bench.overhead", __doc__)
    add = parser.add_argument
    add("--params", choices=PARAMETER_SETS, nargs="+", default=["gpt2", "lora"], help="for the first step")
    add("--repeats", type=at_least(1), default=3, help="new processes per first-step figure")
    return parser.run(run, argv)


def run(arguments: argparse.Namespace) -> None:
    prepare_output_folder(arguments.out)
    machine = describe_machine(arguments.device)
    print(f"{machine}\n", flush=True)

    case_of = partial(Case, "adamw", dtype="fp32", device=arguments.device, target=arguments.target)
    starts = {}
    stages = stage_count(HOST_ROWS, cold_start=False) + 1 + len(arguments.params)
    with tqdm(total=stages, unit="stage", leave=False, disable=None) as progress:
        host = compare(case_of("specks"), HOST_ROWS, arguments.rounds, False, progress)
        with stage(progress, "host time of variants"):
            variants = time_variants(host.case, arguments.rounds)
        for params in arguments.params:
            with stage(progress, f"first steps on {params}"):
                starts[params] = measure_warm_start(case_of(params), arguments.repeats)

    path = arguments.out / f"overhead-{arguments.device}.json"
    write_report(path, machine=machine, host=host, variants=variants, first_step=starts)
    tables = format_host_time(host), format_variants(variants, host.case), format_warm_starts(starts)
    print(*tables, f"Wrote {path}", sep="\n\n")


def measure_warm_start(case: Case, repeats: int) -> WarmStart:
    def beyond_allocating(row: str, caches: str | None = None) -> float:
        start = measure_cold_start(case, row, caches)
        return start.first_call_s - start.allocation_s

    with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as caches:
        filling = beyond_allocating("compiled", caches)
        samples = [
            (beyond_allocating("compiled", caches), beyond_allocating("fused")) for _ in range(repeats)
        ]
    return WarmStart(filling, *map(statistics.median, zip(*samples, strict=True)))


def format_host_time(host: Comparison) -> str:
    tensors = len(host.case.shapes)
    title = f"Host time: {tensors:,} tensors of {host.case.elements // tensors} elements"
    lines = [
        [row.label, f"{row.timing.median_s / tensors * 1e6:.2f}", f"{row.speedup:.2f}x"] for row in host.rows
    ]
    return align([[title, "microseconds per tensor", f"vs {host.baseline}"], *lines])


def format_variants(variants: dict[str, Timing], case: Case) -> str:
    times = {name: timing.median_s / len(case.shapes) * 1e6 for name, timing in variants.items()}
    lines = [[name, f"{own:.2f}", f"{own / times['AdamW']:.2f}x"] for name, own in times.items()]
    return align([["Compiled variants", "microseconds per tensor", "of AdamW's time"], *lines])


def format_warm_starts(starts: dict[str, WarmStart]) -> str:
    lines = [
        ["First step beyond allocating state, ms", "ours, empty cache", "ours, warm cache", "torch fused"]
    ]
    lines += [[params, *map(format_ms, astuple(start))] for params, start in starts.items()]
    return align(lines)
