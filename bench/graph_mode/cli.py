"""`python -m bench.graph_mode`: clipping, loss scaling and the whole training step, beside torch's."""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils import clip_grad_norm_

import compiled_optim as co
from bench.shared.case import Case
from bench.shared.command_line import CommandLine
from bench.shared.errors import Disagreement
from bench.shared.machine import describe_machine
from bench.shared.parameter_sets import PARAMETER_SETS
from bench.shared.preflight import at_least, multiple_of_4
from bench.shared.tensors import as_parameters, random_gradients, random_weights
from compiled_optim.measure.timing import seconds_taken, time_interleaved

MAX_NORM = 1.0
SCALE = 1024.0
# Large enough for the update to depend on the gradient's size, so that a wrong clip factor shows.
ADAMW: dict[str, Any] = {"lr": 1e-2, "eps": 1e-2}
# Relative to the update. torch sums squares in fp32, which alone is off by 3e-4 on the GPT-2 set.
TOLERANCE = 3e-3

Row = tuple[list[torch.Tensor], Callable[[], object]]


def optimizer_rows(case: Case, scaled: bool) -> tuple[dict[str, Row], Callable[[], object]]:
    """Each row has its own gradients, since torch's calls change them, and a call that restores them."""
    weights = random_weights(case)
    gradients = [gradient * (SCALE if scaled else 1) for gradient in random_gradients(case)]
    theirs, ours = (as_parameters(weights, [gradient.clone() for gradient in gradients]) for _ in range(2))
    fused = torch.optim.AdamW(theirs, fused=True, **ADAMW)
    compiled = co.compile_step(co.AdamW(ours, **ADAMW), max_grad_norm=MAX_NORM, strict=True)
    their_scaler = torch.amp.GradScaler(case.device, SCALE, growth_interval=10**6, enabled=scaled)
    our_scaler = co.GradScaler(SCALE, growth_interval=10**6, enabled=scaled)
    for scaler in (their_scaler, our_scaler):
        scaler.scale(torch.ones((), device=case.device))

    def torch_step() -> None:
        their_scaler.unscale_(fused)
        clip_grad_norm_(theirs, MAX_NORM)
        their_scaler.step(fused)
        their_scaler.update()

    def restore() -> None:
        for params in (theirs, ours):
            torch._foreach_copy_([param.grad for param in params], gradients)  # type: ignore[misc]

    return {
        "torch, fused=True": (theirs, torch_step),
        "ours": (ours, lambda: our_scaler.minimize(compiled)),
    }, restore


def training_rows(layers: int, width: int, device: str) -> dict[str, Row]:
    torch.manual_seed(0)
    vocabulary = 16 * width
    blocks = [
        torch.nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
        for _ in range(layers)
    ]
    model = torch.nn.Sequential(
        torch.nn.Embedding(vocabulary, width), *blocks, torch.nn.Linear(width, vocabulary)
    )
    tokens, targets = torch.randint(vocabulary, (2, 2, 64), device=device)

    def loss_of(net: Callable[..., torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(net(tokens).flatten(0, 1), targets.flatten())

    def in_parts(compile_model: bool) -> Row:
        net = copy.deepcopy(model).to(device)
        forward = torch.compile(loss_of) if compile_model else loss_of
        optimizer = torch.optim.AdamW(net.parameters(), fused=compile_model or None, **ADAMW)

        def step() -> None:
            forward(net).backward()
            clip_grad_norm_(net.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()

        return list(net.parameters()), step

    net = copy.deepcopy(model).to(device)
    optimizer = co.compile_step(co.AdamW(net.parameters(), **ADAMW), max_grad_norm=MAX_NORM, strict=True)
    whole: Row = (list(net.parameters()), co.compile_train_step(lambda: loss_of(net), optimizer))
    return {"eager": in_parts(False), "compiled model, fused=True": in_parts(True), "ours, one graph": whole}


def compare(
    title: str,
    rows: dict[str, Row],
    device: str,
    rounds: int | None,
    restore: Callable[[], object] = lambda: None,
) -> None:
    def flat(params: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([param.detach().flatten() for param in params])

    first_calls, reference = {}, None
    for name, (params, step) in rows.items():
        before = flat(params)
        first_calls[name] = seconds_taken(step, device)
        update = flat(params) - before
        reference = update if reference is None else reference
        if not (error := (update - reference).norm() / reference.norm()) <= TOLERANCE:
            raise Disagreement(f"{title}: the update of {name!r} differs from the first row's by {error:.1e}")
    timings = time_interleaved({name: step for name, (_, step) in rows.items()}, device, restore, rounds)
    baseline = next(iter(timings.values())).median_s
    print(f"\n{title:<32}{'step ms':>9}{'quartiles':>14}{'speed':>8}{'first call s':>14}")
    for name, timing in timings.items():
        quartiles = f"{timing.lower_quartile_s * 1e3:.1f}-{timing.upper_quartile_s * 1e3:.1f}"
        speed = baseline / timing.median_s
        times = f"{timing.median_s * 1e3:>9.1f}{quartiles:>14}{speed:>7.2f}x{first_calls[name]:>14.1f}"
        print(f"  {name:<30}{times}")


def main(argv: list[str] | None = None) -> int:
    parser = CommandLine("bench.graph_mode", __doc__, lacks=("--target", "--out"))
    parser.add_argument("--params", choices=PARAMETER_SETS, default="gpt2")
    parser.add_argument(
        "--layers", type=at_least(0), default=4, help="of the transformer; 0 leaves training out"
    )
    parser.add_argument(
        "--width", type=multiple_of_4, default=512, help="of the transformer; a multiple of 4"
    )
    return parser.run(run, argv)


def run(args: argparse.Namespace) -> None:
    print(describe_machine(args.device), flush=True)
    for title, scaled in (("clip and step", False), ("unscale, clip and step", True)):
        rows, restore = optimizer_rows(Case("adamw", args.params, "fp32", args.device), scaled)
        compare(title, rows, args.device, args.rounds, restore)
        del rows, restore
    if args.layers:
        rows = training_rows(args.layers, args.width, args.device)
        compare("whole training step", rows, args.device, args.rounds)
