"""Times the host's step under offload: in DeepSpeed beside CPUAdam, under FSDP2, and with int8 state."""

import argparse
import functools
import gc
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from bench.offload import steps, zero
from bench.offload.contest import Result, Side, compare
from bench.offload.model import one_rank
from bench.shared.case import Case
from bench.shared.command_line import CommandLine
from bench.shared.machine import describe_machine
from bench.shared.parameter_sets import PARAMETER_SETS
from bench.shared.preflight import prepare_output_folder, require_memory
from bench.shared.report import write_report
from bench.shared.tensors import random_gradients, random_weights
from compiled_optim.measure.table import align, format_ms, format_quartiles

# For a row's two sides.
_BYTES_PER_ELEMENT = 52


class Job(NamedTuple):
    label: str
    sides: Callable[[list[Tensor], list[Tensor]], tuple[Side, Side]]
    dtype: str
    # How many times faster ours should be.
    target: float | None = None
    # On the update's relative error. torch's clipping sums a tensor's squares in fp32.
    bound: float = 1e-2
    params: str | None = None


JOBS = {
    "zero2": Job("ZeRO-2, against CPUAdam", functools.partial(zero.sides, zero.ZERO2), "bf16", 1.8, 1e-4),
    "zero3": Job("ZeRO-3, against CPUAdam", functools.partial(zero.sides, zero.ZERO3), "bf16", 1.2, 1e-4),
    "zero3-weights": Job(
        "The same, with offloaded weights",
        functools.partial(zero.sides, zero.ZERO3_WITH_WEIGHTS),
        "bf16",
        bound=1e-4,
    ),
    "fsdp": Job("FSDP2, against clip_grad_norm_ and fused=True", steps.under_fsdp, "fp32", 1.4),
    # An eighth is the spacing of int8 state.
    "int8": Job("Remainder and int8 state, against ours in fp32", steps.with_int8_state, "bf16", 1.0, 1 / 8),
    "per-tensor": Job(
        "An optimizer for each tiny tensor, against fused=True",
        steps.one_for_each_tensor,
        "fp32",
        None,
        1e-4,
        "tiny",
    ),
}


def main(argv: list[str] | None = None) -> int:
    parser = CommandLine("bench.offload", __doc__, lacks=("--device", "--target"))
    parser.set_defaults(rounds=9)
    add = parser.add_argument
    add("--params", choices=PARAMETER_SETS, default="gpt2")
    add(
        "--only", choices=JOBS, nargs="+", default=list(JOBS), metavar="ROW", help=f"any of {', '.join(JOBS)}"
    )
    return parser.run(run, argv)


def run(arguments: argparse.Namespace) -> None:
    case = Case("adamw", arguments.params, "bf16")
    require_memory(case, 2, _BYTES_PER_ELEMENT * case.elements, "--params")
    prepare_output_folder(arguments.out)
    machine, results = describe_machine("cpu"), {}
    print(f"{machine}\n", flush=True)
    path = arguments.out / "offload-cpu.json"
    with one_rank():
        for name in arguments.only:
            results[name] = measure(JOBS[name], arguments.params, arguments.rounds)
            write_report(path, machine=machine, params=arguments.params, results=results)
            gc.collect()  # Sharded models hold themselves in cycles.
    header = [
        f"AdamW on {arguments.params}",
        "ours, ms",
        "quartiles",
        "theirs, ms",
        "quartiles",
        "speed",
        "error",
        "target",
    ]
    print(align([header, *(cells(JOBS[name], result) for name, result in results.items())]))
    for name, result in results.items():
        if result.remark:
            print(f"{JOBS[name].label}: {result.remark} per parameter")
    print(f"\nNo transfer to a device is timed: the host waits for those too.\nWrote {path}")


def measure(job: Job, params: str, rounds: int) -> Result:
    case = Case("adamw", job.params or params, job.dtype)
    # As small as a trained model's, so that the update shows in bf16.
    weights = [weight.mul_(2**-6) for weight in random_weights(case)]
    ours, theirs = job.sides(weights, list(random_gradients(case)))
    try:
        return compare(ours, theirs, weights, job.bound, rounds)
    finally:
        ours.close()
        theirs.close()


def cells(job: Job, result: Result) -> list[str]:
    times = [
        cell
        for own in (result.ours, result.theirs)
        for cell in (format_ms(own.median_s), format_quartiles(own))
    ]
    verdict = f"{job.target:g}x {'met' if result.speed >= job.target else 'missed'}" if job.target else "-"
    return [job.label, *times, f"{result.speed:.2f}x", f"{result.relative_error:.1g}", verdict]
