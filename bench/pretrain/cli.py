"""Trains a small byte-level transformer from scratch with each optimizer, and plots the loss.

Each optimizer takes the learning rate of a sweep that does best on the first seed.
"""

import argparse
import math
import statistics
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure

from bench.finetune.corpus import DEFAULT_CREDIT
from bench.pretrain.model import Model
from bench.pretrain.optimizers import ENTRIES, SWEEP
from bench.pretrain.runs import BATCH, Run, Runs, set_mode
from bench.shared.command_line import CommandLine
from bench.shared.devices import multiplies_bf16
from bench.shared.machine import describe_machine
from bench.shared.preflight import (
    at_least,
    multiple_of_4,
    positive,
    prepare_output_folder,
)
from bench.shared.report import write_report
from compiled_optim.measure.table import align, format_ms
from compiled_optim.measure.timing import seconds_taken

_MODEL = "forward and backward"
# The first steps make state and compile.
_UNTIMED = 3


@dataclass
class Result:
    # The first seed's held-out loss at each learning rate.
    sweep: dict[float, float]
    # A run for each seed, at the best rate.
    runs: list[Run]


def main(argv: list[str] | None = None) -> int:
    parser = CommandLine("bench.pretrain", __doc__, lacks=("--target", "--rounds"))
    add = parser.add_argument
    add(
        "--only", nargs="+", choices=ENTRIES, help="by default, all, but torch's Muon only with bf16 products"
    )
    add("--text", type=Path, metavar="FILE", help=f"UTF-8 text (default: {DEFAULT_CREDIT})")
    add("--steps", type=at_least(3), default=200)
    add("--width", type=multiple_of_4, default=128, help="a multiple of 4")
    add("--layers", type=at_least(1), default=2)
    add("--seeds", type=at_least(1), default=3)
    add("--sweep", nargs="+", type=positive, default=SWEEP, help="multiples of each optimizer's base rate")
    add("--rounds", type=at_least(0), default=30, help="timed steps per optimizer, or 0 for no times")
    add("--resume", action="store_true", help="use the runs that --out already holds")
    return parser.run(run, argv)


def run(arguments: argparse.Namespace) -> None:
    device = arguments.device
    runs = Runs(arguments)
    prepare_output_folder(arguments.out)
    names = arguments.only or [name for name in ENTRIES if name != "torch-muon" or multiplies_bf16(device)]
    results = {name: _tuned(runs, name, arguments) for name in names}
    seconds = _time_steps(runs, results, arguments) if arguments.rounds else {}
    lines = [
        ["", "lr", "held-out loss", "each seed", *(["optimizer ms", "whole step ms"] if seconds else [])]
    ]
    for name, result in results.items():
        losses = [seed.held_out_loss for seed in result.runs]
        line = [ENTRIES[name].label, f"{result.runs[0].lr:g}", f"{statistics.fmean(losses):.3f}"]
        times = map(format_ms, [seconds[name], seconds[name] + seconds[_MODEL]] if seconds else [])
        lines.append([*line, "; ".join(f"{loss:.3f}" for loss in losses), *times])
    path, machine = arguments.out / f"pretrain-{device}.json", describe_machine(device)
    write_report(path, machine=machine, settings=vars(arguments), results=results, seconds=seconds)
    plot(results, seconds, path.with_suffix(".png"))
    print(f"{machine}\n{align(lines)}\n\nWrote {path} and its plot")


def _tuned(runs: Runs, name: str, arguments: argparse.Namespace) -> Result:
    tried = [runs.get(name, factor * ENTRIES[name].lr, 0) for factor in arguments.sweep]
    best = min(tried, key=lambda tried: (math.isnan(tried.held_out_loss), tried.held_out_loss))
    others = [runs.get(name, best.lr, seed) for seed in range(1, arguments.seeds)]
    return Result({each.lr: each.held_out_loss for each in tried}, [best, *others])


def _time_steps(runs: Runs, results: dict[str, Result], arguments: argparse.Namespace) -> dict[str, float]:
    """Mean seconds, since SOAP does some work on every tenth step. Taking turns evens out drift."""

    def backward(model: Model) -> None:
        model.zero_grad()
        model(batch).backward()

    def step(optimizers: list[torch.optim.Optimizer]) -> None:
        for optimizer in optimizers:
            optimizer.step()

    batch, steps = runs.blocks[:BATCH].to(arguments.device), {_MODEL: partial(backward, runs.model(0))}
    for name, result in results.items():
        backward(model := runs.model(0))
        set_mode(optimizers := ENTRIES[name].build(model, result.runs[0].lr), "train")
        steps[name] = partial(step, optimizers)
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(_UNTIMED + arguments.rounds):
        for name, function in steps.items():
            seconds[name].append(seconds_taken(function, arguments.device))
    return {name: statistics.fmean(times[_UNTIMED:]) for name, times in seconds.items()}


def plot(results: dict[str, Result], seconds: dict[str, float], path: Path) -> None:
    figure = Figure((11, 4), layout="constrained")
    by_step, *timed, by_rate = figure.subplots(1, 3 if seconds else 2)
    for index, (name, result) in enumerate(results.items()):
        losses = torch.tensor([seed.losses for seed in result.runs])
        steps = torch.arange(1, losses.shape[1] + 1)
        smooth = torch.stack([losses[:, max(0, step - 10) : step].mean(1) for step in steps.tolist()])
        style = {"color": f"C{index}", "linestyle": "--" if name == "torch-muon" else "-"}
        by_step.plot(steps, smooth.mean(1), label=ENTRIES[name].label, **style)
        by_step.fill_between(
            steps, smooth.amin(1), smooth.amax(1), color=f"C{index}", alpha=0.15, linewidth=0
        )
        for by_time in timed:
            by_time.plot(steps * (seconds[name] + seconds[_MODEL]), smooth.mean(1), **style)
        by_rate.plot(
            [lr / ENTRIES[name].lr for lr in result.sweep], result.sweep.values(), marker=".", **style
        )
    # The first steps' losses would squeeze the rest.
    early = [statistics.fmean(each.runs[0].losses[len(steps) // 16 :][:10]) for each in results.values()]
    top = statistics.median(early)
    by_step.set(xlabel="step", ylabel="training loss, mean of 10 steps")
    by_step.set_ylim(top=top if math.isfinite(top) else None)
    for by_time in timed:
        by_time.set(xlabel="seconds, at the timed rate", ylim=by_step.get_ylim())
    by_rate.set(xlabel="multiple of the base lr", ylabel="held-out loss, first seed", ylim=by_step.get_ylim())
    by_rate.set_xscale("log", base=2)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)
