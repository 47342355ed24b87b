"""`benchmark`: a user's own optimizer, eager beside compiled, on copies of its parameters."""

import contextlib
import copy
import dataclasses
import inspect
import json
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from compiled_optim.frontends import method, wrappers
from compiled_optim.frontends.compile_step import compile_step, executor_of, explain, settings_of
from compiled_optim.measure import memory
from compiled_optim.measure.table import align, format_ms, format_quartiles
from compiled_optim.measure.timing import Timing, seconds_taken, time_interleaved
from compiled_optim.state.shards import is_sharded
from compiled_optim.step.stepper import NO_GUARDS, STEPPER, Stepper, constructor_guards
from compiled_optim.storage.options import CAUTIONS, DEFAULTS

_CHECKED_STEPS = 3
# Relative to the update. It allows for matrix products in 16 bits, and for signs of sums that are near 0.
_TOLERANCE = 0.03
# Weights, gradients, and state for an optimizer that has yet to make it, in units of fp32 weights.
_COPIES_PER_ROW = 4


@dataclasses.dataclass(frozen=True)
class BenchmarkRow:
    name: str
    timing: Timing
    # The eager step's median time over this one's.
    speedup: float
    first_call_s: float
    # What a step takes on top of weights, gradients and state. None where that cannot be measured.
    peak_bytes: int | None
    # The distance from the eager row's weights, relative to their update.
    difference: float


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
            cells.append([row.name, *times, f"{row.first_call_s:.2f}", peak, f"{row.difference:.0e}"])
        return f"{self.title}\n{align(cells)}"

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
    optimizer: torch.optim.Optimizer, rounds: int | None = None, progress: bool = True
) -> Benchmark:
    """Time this optimizer's eager and compiled steps on its own device, after checking that they agree.

    It works on copies, so weights, gradients, state and the random number generator stay as they are.
    Parameters without a gradient get a random one. Where torch has `fused=True`, that is timed too.

    Args:
        rounds: the number of timed steps of each. By default, enough to know each ratio to 5%.
        progress: show a progress bar on stderr.

    Example:
        >>> print(co.benchmark(torch.optim.AdamW(model.parameters()), rounds=20))
    """
    executor_of(optimizer)  # It refuses anything else than an optimizer.
    optimizer = wrappers.inside(optimizer) or optimizer
    if rounds is not None and (not isinstance(rounds, int) or rounds < 2):
        raise ValueError(f"rounds must be None or an integer of at least 2, but is {rounds!r}")
    params = [param for param in _params(optimizer) if param.requires_grad or param.grad is not None]
    devices = {param.device for param in params}
    if len(devices) != 1 or any(is_sharded(param) or param.is_meta for param in params):
        raise ValueError("benchmark needs trainable parameters that are plain tensors on one device")
    (device,) = devices
    builders = _builders(optimizer)
    needed = len(builders) * _COPIES_PER_ROW * sum(param.numel() * max(param.itemsize, 4) for param in params)
    copies, on_host = f"{len(builders)} copies of the weights, gradients and state", device.type == "cpu"
    with (
        torch.random.fork_rng([] if on_host else [device], device_type="cuda" if on_host else device.type),
        contextlib.nullcontext() if on_host else torch.get_device_module(device).device(device),
    ):
        memory.require_room(needed, device.type, copies)
        try:
            rows, explanation = _compare(builders, device.type, rounds, _Bar(2 * len(builders) + 1, progress))
        except torch.OutOfMemoryError as error:
            raise MemoryError(f"There is no room on {device} for {copies}. {memory.ADVICE}") from error
    sizes = f"{len(params):,} tensors, {sum(map(Tensor.numel, params)):,} elements"
    return Benchmark(f"{type(optimizer).__name__} on {device}: {sizes}", rows, explanation)


def _params(optimizer: Any) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _builders(optimizer: Any) -> dict[str, Callable[[], Any]]:
    settings = settings_of(optimizer)
    eager: dict[str, Any] = {**settings, "target": "eager", "compiler_config": None}
    compiled = {**settings, "target": "auto"} if settings.get("target") == "eager" else settings
    guards = settings.get("max_grad_norm") or settings.get("skip_nonfinite")
    guards = guards or constructor_guards(optimizer) != NO_GUARDS
    # Uncompiled, one of torch's classes takes torch's own step, which knows nothing of our clipping.
    is_ours = guards or method.is_ours(type(optimizer).step)
    builders = {
        "eager": lambda: compile_step(_copy(optimizer), **eager) if is_ours else _copy(optimizer),
        "compiled": lambda: compile_step(_copy(optimizer), **compiled),
    }
    has_extras = any(group.get(name) for group in optimizer.param_groups for name in (*DEFAULTS, *CAUTIONS))
    is_known = type(optimizer).__module__.partition(".")[0] in ("torch", "compiled_optim")
    is_plain = all(param.dtype in (torch.float32, torch.bfloat16) for param in _params(optimizer))
    if isinstance(optimizer, torch.optim.Adam) and is_known and is_plain and not (guards or has_extras):
        builders["torch, fused=True"] = lambda: _as_torchs_fused(_copy(optimizer))
    return builders


def _copy(optimizer: Any) -> Any:
    """With its own parameters and state, and without hooks or a compiled step."""
    twin, memo, generator = object.__new__(type(optimizer)), {}, torch.Generator().manual_seed(0)
    name_of_grad = "decoupled_grad" if getattr(optimizer, "use_decoupled_grad", False) else "grad"
    for param in _params(optimizer):
        if not param.requires_grad and param.grad is None:
            memo[id(param)] = param.detach()  # No step writes it.
            continue
        memo[id(param)] = own = param.detach().clone().requires_grad_()
        grad = getattr(param, name_of_grad, None)
        grad = torch.randn(param.shape, generator=generator) * 0.01 if grad is None else grad.detach()
        own.grad = grad.clone() if grad.is_sparse else torch.empty_like(own).copy_(grad)
        setattr(own, name_of_grad, own.grad)
    memo[id(optimizer)] = twin
    for name, value in vars(optimizer).items():
        if name.startswith("_optimizer_") and name.endswith("hooks"):
            vars(twin)[name] = type(value)()
        elif _is_copied(optimizer, name, value):
            if inspect.isfunction(value) and any(
                own is optimizer for own in inspect.getclosurevars(value).nonlocals.values()
            ):
                raise ValueError(
                    f"benchmark cannot copy {name!r}: that function would act on the original optimizer"
                )
            vars(twin)[name] = copy.deepcopy(value, memo)
    if (guards := constructor_guards(optimizer)) != NO_GUARDS:
        setattr(twin, STEPPER, Stepper(guards))
    return twin


def _is_copied(optimizer: Any, name: str, value: Any) -> bool:
    """Not what belongs to this instance alone, such as a `step` that a scheduler has wrapped."""
    replaces_method = callable(value) and callable(getattr(type(optimizer), name, None))
    return not (replaces_method or name in (STEPPER, "process_group"))


def _as_torchs_fused(optimizer: Any) -> torch.optim.Optimizer:
    groups = [
        {**group, "fused": True, "foreach": None, "capturable": False} for group in optimizer.param_groups
    ]
    fused = torch.optim.Adam(groups)
    fused.state = defaultdict(dict, optimizer.state)
    for param, state in fused.state.items():
        state.update({"step": state["step"].to(param.device, torch.float32)} if state else {})
    return fused


def _compare(
    builders: dict[str, Callable[[], Any]], device: str, rounds: int | None, bar: "_Bar"
) -> tuple[list[BenchmarkRow], str]:
    optimizers, first, differences = {}, {}, {}
    for name, build in builders.items():
        bar.advance(f"checking {name}")
        optimizers[name] = own = build()
        if name == "eager":
            start = [param.detach().to("cpu", copy=True) for param in _params(own) if param.grad is not None]
        torch.default_generator.manual_seed(0)  # For optimizers that draw numbers.
        first[name], *_ = [seconds_taken(own.step, device) for _ in range(_CHECKED_STEPS)]
        differences[name] = _difference(name, own, optimizers["eager"], start)
    bar.advance("timing")
    steps = {name: own.step for name, own in optimizers.items()}
    timings, rows = time_interleaved(steps, device, lambda: None, rounds), []
    for name, timing in timings.items():
        bar.advance(f"memory of {name}")
        peak = memory.peak_extra_bytes(steps[name], device) if memory.can_measure(device) else None
        speedup = timings["eager"].median_s / timing.median_s
        rows.append(BenchmarkRow(name, timing, speedup, first[name], peak, differences[name]))
    bar.close()
    return rows, str(explain(optimizers["compiled"]))


def _difference(name: str, optimizer: Any, eager: Any, start: list[Tensor]) -> float:
    """Raises if it is more than the weights' own rounding and `_TOLERANCE` explain."""
    found, expected = ([p.detach() for p in _params(own) if p.grad is not None] for own in (optimizer, eager))
    squares = torch.zeros(3, dtype=torch.float64)
    for own, wanted, before in zip(found, expected, start, strict=True):
        wide, rounding = torch.promote_types(own.dtype, torch.float32), torch.finfo(own.dtype).eps
        own, wanted = own.to("cpu", wide), wanted.to("cpu", wide)
        squares += (
            torch.stack([(own - wanted).norm(), (wanted - before).norm(), wanted.norm() * rounding]) ** 2
        )
    distance, update, rounding = squares.sqrt().tolist()
    if not distance <= _TOLERANCE * update + 2 * rounding:
        raise RuntimeError(
            f"After {_CHECKED_STEPS} steps, {name!r} is {distance:.2g} away from the eager weights, "
            f"which have moved by {update:.2g}. Its time would mean nothing. Are all gradients finite?"
        )
    if not update:
        raise ValueError(
            f"{_CHECKED_STEPS} steps have moved no weight, so their time would mean nothing. "
            "Is the learning rate 0, or are the steps skipped for a gradient that is not finite?"
        )
    return distance / update


class _Bar:
    def __init__(self, stages: int, is_shown: bool) -> None:
        self._stages, self._done, self._is_shown = stages, 0, is_shown

    def advance(self, label: str) -> None:
        self._print(f"\r[{'#' * self._done:<{self._stages}}] {label:<30}")
        self._done += 1

    def close(self) -> None:
        self._print(f"\r{'':<{self._stages + 33}}\r")

    def _print(self, text: str) -> None:
        if self._is_shown:
            print(text, end="", file=sys.stderr, flush=True)
