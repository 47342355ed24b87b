"""`benchmark`: what a user's optimizer, or their whole training step, gains from being compiled."""

import contextlib
import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.ddp import replica_groups
from compiled_optim._torch.modules import modules_holding
from compiled_optim._torch.sharding import is_flattened
from compiled_optim.frontends import wrappers
from compiled_optim.frontends.compile_step import executor_of, explain
from compiled_optim.measure import memory
from compiled_optim.measure.comparison import Comparison, Progress
from compiled_optim.measure.copies import norm_group_of, trained_params
from compiled_optim.measure.ranks import Ranks
from compiled_optim.measure.snapshot import Snapshot
from compiled_optim.measure.step_comparison import step_comparison
from compiled_optim.measure.table import align, format_ms, format_quartiles
from compiled_optim.measure.timing import Timing, time_interleaved
from compiled_optim.measure.training_comparison import Training
from compiled_optim.state.groups import params_of
from compiled_optim.state.shards import local
from compiled_optim.state.spread import cut_of
from compiled_optim.step.stepper import steps_in_backward

_ROWS = 3
# Weights, gradients, and state for an optimizer that has yet to make it, in units of fp32 weights.
_COPIES_PER_ROW = 4
_COPIES = f"{_ROWS} copies of the weights, gradients and state"


@dataclasses.dataclass(frozen=True)
class BenchmarkRow:
    name: str
    timing: Timing
    # The first row's median time over this one's.
    speedup: float
    first_call_s: float
    # What a step takes on top of weights, gradients and state. None where that cannot be measured.
    peak_bytes: int | None
    # The distance from the eager row's weights, relative to their update. None if torch has no such step.
    difference: float | None
    # What torch's row consists of, or why graph mode is not one graph.
    note: str


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """What `benchmark` returns. Print it for a table."""

    title: str
    rows: list[BenchmarkRow]
    explanation: str

    def __str__(self) -> str:
        cells = [["", "step ms", "quartiles", "speedup", "first call s", "peak MiB", "difference"]]
        for row in self.rows:
            times = format_ms(row.timing.median_s), format_quartiles(row.timing), f"{row.speedup:.2f}x"
            peak = "-" if row.peak_bytes is None else f"{row.peak_bytes / 2**20:.1f}"
            difference = "-" if row.difference is None else f"{row.difference:.0e}"
            cells.append([row.name, *times, f"{row.first_call_s:.2f}", peak, difference])
        notes = [f"[{row.name}] {row.note}" for row in self.rows if row.note]
        return "\n".join([self.title, align(cells), *notes])

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1)

    def plot(self, path: str | Path) -> None:
        """Save a bar chart. It needs matplotlib."""
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ImportError("A plot needs matplotlib: pip install matplotlib") from error
        figure = Figure((7, 1.2 + 0.5 * len(self.rows)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh([row.name for row in self.rows], [row.timing.median_s * 1e3 for row in self.rows])
        axes.bar_label(bars, [f" {row.speedup:.2f}x" for row in self.rows])
        axes.set(xlabel="ms per step", xmargin=0.15)
        axes.invert_yaxis()
        figure.suptitle(self.title, fontsize="medium", parse_math=False)
        figure.savefig(path)


def benchmark(
    optimizer: torch.optim.Optimizer,
    rounds: int | None = None,
    progress: bool = True,
    *,
    fn: Callable[..., Any] | None = None,
    batch: Any = (),
) -> Benchmark:
    """Time this optimizer's step eager, compiled and with torch's tools, after checking that they agree.

    With `fn`, time a whole training step: in eager torch, with a compiled model, and in graph mode.
    Afterwards weights, buffers, gradients, state and random generators are as they were. If the optimizer or
    `fn` spans several ranks, call it on all of them.

    Args:
        rounds: the number of timed steps of each. By default, enough to know each ratio to 5%.
        progress: show a progress bar on stderr.
        fn: returns the loss, as for `compile_train_step`. Without it, missing gradients are random.
        batch: a tuple or list of the arguments of `fn`. Anything else is its one argument.

    Example:
        >>> print(co.benchmark(torch.optim.AdamW(model.parameters()), rounds=20))
    """
    executor_of(optimizer)  # Raises for anything but an optimizer.
    while (inner := wrappers.inside(optimizer)) is not None:
        optimizer = inner
    batch = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
    params = trained_params(optimizer)
    holders = [] if fn is None else modules_holding(params)
    meshes = dict.fromkeys(axis for param in params_of(optimizer) for axis, _ in cut_of(param))
    replicas = [] if fn is None else replica_groups(params)
    groups = norm_group_of(optimizer), getattr(optimizer, "process_group", None), *replicas
    ranks = Ranks([*meshes, *groups])
    with ranks.failing_together():
        _check_arguments(optimizer, rounds, fn, batch)
        device = _device_with_room(params)
    most, negated_least = ranks.max(rounds or 0, -(rounds or 0))
    if most != -negated_least:
        raise ValueError("rounds must be the same on all ranks")
    bar, on_host = Progress(2 * _ROWS + 1, progress and ranks.is_first), device.type == "cpu"
    with (
        torch.random.fork_rng([] if on_host else [device], device_type="cuda" if on_host else device.type),
        _as_current(device),
        contextlib.closing(bar),
        contextlib.ExitStack() as borrowed,
    ):
        try:
            if fn is None:
                comparison = step_comparison(optimizer, device.type, ranks, bar)
            else:
                with ranks.failing_together():
                    snapshot = borrowed.enter_context(Snapshot(params, holders))
                borrowed.enter_context(torch.enable_grad())
                comparison = Training(optimizer, fn, batch, snapshot, ranks).comparison(bar)
            rows = _timed(comparison, device.type, rounds, bar)
        except torch.OutOfMemoryError as error:
            raise MemoryError(f"There is no room on {device} for {_COPIES}. {memory.ADVICE}") from error
    job = type(optimizer).__name__ if fn is None else f"A training step with {type(optimizer).__name__}"
    place = f"{device}, slowest rank" if comparison.ranks.axes else device
    sizes = f"{len(params):,} tensors, {sum(map(Tensor.numel, params)):,} elements"
    return Benchmark(f"{job} on {place}: {sizes}", rows, str(explain(comparison.compiled)))


def _check_arguments(optimizer: Any, rounds: Any, fn: Any, batch: tuple[Any, ...]) -> None:
    if rounds is not None and (not isinstance(rounds, int) or rounds < 2):
        raise ValueError(f"rounds must be None or an integer of at least 2, but is {rounds!r}")
    if wrappers.is_zero_redundancy(optimizer):
        raise ValueError("benchmark cannot copy a ZeroRedundancyOptimizer. Its .optim has this rank's step")
    if fn is None:
        if batch:
            raise ValueError("batch needs fn, the function that takes it and returns the loss")
    elif not callable(fn):
        raise TypeError(f"fn must be a function that returns the loss, but is {type(fn).__name__}")
    elif steps_in_backward(optimizer):
        raise ValueError("Under step_in_backward, fn would step your optimizer. Remove the handle first")
    elif getattr(optimizer, "use_decoupled_grad", False):
        raise ValueError("The backward pass of fn makes .grad, which use_decoupled_grad=True does not read")
    elif any(map(is_flattened, params_of(optimizer))):
        raise ValueError("benchmark cannot time a training step of FullyShardedDataParallel. Use fully_shard")


def _device_with_room(params: list[Tensor]) -> torch.device:
    parts = list(map(local, params))
    devices = {part.device for part in parts}
    if len(devices) != 1 or parts[0].is_meta:
        raise ValueError("benchmark needs trainable parameters that are all on one device")
    (device,) = devices
    needed = _ROWS * _COPIES_PER_ROW * sum(part.numel() * max(part.itemsize, 4) for part in parts)
    with _as_current(device):
        memory.require_room(needed, device.type, _COPIES)
    return device


def _as_current(device: torch.device) -> Any:
    return (
        contextlib.nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device)
    )


def _timed(comparison: Comparison, device: str, rounds: int | None, bar: Progress) -> list[BenchmarkRow]:
    bar.advance("timing")
    entries, ranks, reset = comparison.entries, comparison.ranks, comparison.reset or (lambda: None)
    steps = {entry.name: entry.step for entry in entries}
    timings = time_interleaved(steps, device, reset, rounds, comparison.reset is not None, ranks)
    has_peaks, rows = ranks.max(not memory.can_measure(device)) == [0], []
    for name, step, first, difference, note in entries:
        bar.advance(f"memory of {name}")
        peak = int(ranks.max(memory.peak_extra_bytes(step, device))[0]) if has_peaks else None
        speedup = timings[entries[0].name].median_s / timings[name].median_s
        rows.append(BenchmarkRow(name, timings[name], speedup, ranks.max(first)[0], peak, difference, note))
    return rows
