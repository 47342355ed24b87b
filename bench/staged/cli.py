"""Times optimizers with reductions and AdamW's extras, beside their peers and beside torch's fused AdamW.

Peers need the `peers` extra. torch's Muon is left out where the device has no bf16 products.
"""

import argparse
import contextlib
import importlib
import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

import compiled_optim as co
from bench.shared.agreement import update_error
from bench.shared.bandwidth import measure_bandwidth
from bench.shared.case import Case
from bench.shared.command_line import CommandLine
from bench.shared.devices import multiplies_bf16
from bench.shared.errors import Disagreement
from bench.shared.machine import describe_machine
from bench.shared.parameter_sets import PARAMETER_SETS
from bench.shared.preflight import prepare_output_folder
from bench.shared.report import write_report
from bench.shared.tensors import as_parameters, flip, random_gradients, random_weights
from bench.staged.muon_loop import IterationLoop, MuonLoop
from compiled_optim.measure.table import align, format_ms
from compiled_optim.measure.timing import seconds_taken, time_interleaved

Factory = Callable[[list[torch.Tensor]], Any]
_RATES: dict[str, Any] = {"lr": 0.1, "weight_decay": 0.1}
_SETS = ["resnet50", "lora", "tiny", "gpt2"]
# It takes another step than the rest, so it is only timed.
_YARDSTICK = "fused AdamW"
_ON_MATRICES = ("muon", "normuon")


class Contest(NamedTuple):
    ours: Factory
    peers: dict[str, Factory]
    # What our stages read and write for each fp32 element. None where arithmetic sets the pace.
    moved_bytes: int | None
    # Relative to the update.
    bound: float = 1e-3
    # They take another step than ours, so they are only timed.
    yardsticks: Mapping[str, Factory] = {}


def _timm(name: str, **options: Any) -> dict[str, Factory]:
    try:
        return {"timm": partial(getattr(importlib.import_module("timm.optim"), name), **_RATES, **options)}
    except ImportError:
        return {}


def _authors(package: str, name: str, **options: Any) -> dict[str, Factory]:
    try:
        cls = getattr(importlib.import_module(package), name)
    except ImportError:
        return {}

    def make(params: list[torch.Tensor]) -> Any:
        for param in params if package == "schedulefree" else ():  # Its step overwrites the gradients.
            param.grad = None if param.grad is None else param.grad.clone()
        with contextlib.redirect_stdout(None):  # prodigyopt prints its kind of decay.
            return _in_train_mode(cls(params, **_RATES, **options))

    return {package: make}


def _in_train_mode(optimizer: Any) -> Any:
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def contests(device: str) -> dict[str, Contest]:
    def ours(cls: Any, **options: Any) -> Factory:
        return lambda params: co.compile_step(_in_train_mode(cls(params, **_RATES, **options)), strict=True)

    muons: dict[str, Factory] = {"the same loop in fp32": partial(MuonLoop, **_RATES)}
    if multiplies_bf16(device) and hasattr(torch.optim, "Muon"):
        muons["torch"] = partial(torch.optim.Muon, **_RATES)
    plain = {"AdamW without it": ours(co.AdamW)}
    return {
        "lamb": Contest(ours(co.Lamb), _timm("Lamb", max_grad_norm=None), 16 + 28),
        "lars": Contest(ours(co.Lars, momentum=0.9), _timm("Lars", momentum=0.9), 8 + 20),
        "cautious": Contest(ours(co.AdamW, cautious=True), _timm("AdamWLegacy", caution=True), 8 + 28),
        "adafactor": Contest(
            ours(co.Adafactor), {"torch": partial(torch.optim.Adafactor, **_RATES)}, 8 + 4 + 12
        ),
        # With this `d0`, the first step is large enough to check.
        "prodigy": Contest(ours(co.Prodigy, d0=0.1), _authors("prodigyopt", "Prodigy", d0=0.1), 20 + 28),
        "schedule-free": Contest(
            ours(co.AdamWScheduleFree), {**_authors("schedulefree", "AdamWScheduleFree"), **plain}, 28
        ),
        "ema": Contest(ours(co.AdamW, ema_decay=0.999), plain, 28 + 8),
        "norms": Contest(ours(co.AdamW, track_norms=True), plain, 28),
        "muon": Contest(ours(co.Muon), muons, None, 0.05, {"its iteration alone": IterationLoop}),
        "normuon": Contest(
            ours(co.NorMuon, cautious_weight_decay=True), {}, None, yardsticks={"our Muon": ours(co.Muon)}
        ),
    }


def main(argv: list[str] | None = None) -> int:
    parser = CommandLine("bench.staged", __doc__, lacks=("--target",))
    add = parser.add_argument
    add("--only", nargs="+", choices=contests("cpu"), help="by default, all")
    add("--params", nargs="+", choices=PARAMETER_SETS, default=_SETS, help="Muon takes the matrices of each")
    return parser.run(run, argv)


def run(arguments: argparse.Namespace) -> None:
    prepare_output_folder(arguments.out)
    machine, bandwidth = describe_machine(arguments.device), measure_bandwidth(arguments.device)
    print(machine, flush=True)
    results: dict[str, dict[str, Any]] = {params: {} for params in arguments.params}
    lines = [["", "set", "ms", "of bandwidth", "first call s", _YARDSTICK, "beside", "its ms", "speed"]]
    for (name, contest), params in itertools.product(contests(arguments.device).items(), arguments.params):
        if name not in (arguments.only or [name]) or (name in _ON_MATRICES and not _matrices(params)):
            continue
        case = Case("adamw", params, "fp32", arguments.device)
        timings, first_call = results[params][name] = _measure(name, contest, case, arguments.rounds)
        bandwidth = max(bandwidth, measure_bandwidth(arguments.device))  # A shared machine drifts.
        ours, moved = timings["ours"].median_s, (contest.moved_bytes or 0) * case.elements
        yardstick = timings[_YARDSTICK].median_s
        share = f"{moved / ours / bandwidth:.0%}" if moved else "-"
        line = [name, params, format_ms(ours), share, f"{first_call:.1f}", f"{yardstick / ours:.2f}x"]
        for peer in [*contest.peers, *contest.yardsticks] or ["ours"]:
            theirs = timings[peer].median_s
            lines.append([*line, peer, format_ms(theirs), f"{theirs / ours:.2f}x"])
    write_report(path := arguments.out / f"staged-{arguments.device}.json", machine=machine, results=results)
    print(f"{align(lines)}\n\nMeasured bandwidth: {bandwidth / 1e9:.1f} GB/s\nWrote {path}")


def _matrices(params: str) -> list[int]:
    """The places of those after the first two, which in a language model are embeddings."""
    return [index for index, shape in enumerate(PARAMETER_SETS[params]) if index > 1 and len(shape) == 2]


def _measure(name: str, contest: Contest, case: Case, rounds: int | None) -> tuple[Any, float]:
    pairs = list(zip(random_weights(case), random_gradients(case), strict=True))
    if name in _ON_MATRICES:
        pairs = [pairs[index] for index in _matrices(case.params)]
    weights, gradients = map(list, zip(*pairs, strict=True))
    factories: dict[str, Factory] = {
        "ours": contest.ours,
        **contest.peers,
        **contest.yardsticks,
        _YARDSTICK: partial(torch.optim.AdamW, fused=True),
    }
    optimizers = {label: make(as_parameters(weights, gradients)) for label, make in factories.items()}
    first_call, *_ = [seconds_taken(optimizer.step, case.device) for optimizer in optimizers.values()]
    # In fp64, since torch's fp32 norm of a large tensor is off by more than the bound. Once for each shape.
    for index in {weight.shape: index for index, weight in enumerate(weights)}.values():
        for label, make in contest.peers.items():
            make(exact := as_parameters([weights[index].double()], [gradients[index].double()])).step()
            found = optimizers["ours"].param_groups[0]["params"][index]
            if not (error := update_error(found, exact[0].detach(), weights[index])) <= contest.bound:
                raise Disagreement(f"{name}: our update is {error:.2g} away from that of {label}")
    steps = {label: optimizer.step for label, optimizer in optimizers.items()}
    return time_interleaved(steps, case.device, lambda: flip(gradients), rounds), first_call
