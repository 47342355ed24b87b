"""Trains a small byte-level transformer from scratch with AdamW, our Muon and torch's, and plots the loss."""

import argparse
import copy
import itertools
import statistics
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

import compiled_optim as co
from bench.finetune.corpus import DEFAULT_CREDIT, draw_batches, read_text, split_into_blocks
from bench.finetune.training import warm_up_then_cosine
from bench.shared.devices import DEVICES, open_device
from bench.shared.errors import exit_status
from bench.shared.machine import describe_machine
from bench.shared.preflight import at_least, prepare_output_folder, require_compiling_enabled
from bench.shared.report import write_report
from compiled_optim.measure.table import align, format_ms
from compiled_optim.measure.timing import seconds_taken

LENGTH, BATCH, HELD_OUT = 64, 16, 128
# With this scaling, one learning rate suits all three.
MUON: dict[str, Any] = {"adjust_lr_fn": "match_rms_adamw"}


class Model(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, width), nn.Embedding(LENGTH, width)
        block = partial(
            nn.TransformerEncoderLayer, width, 4, 4 * width, 0.0, batch_first=True, norm_first=True
        )
        self.blocks = nn.ModuleList(block() for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, text: Tensor) -> Tensor:
        x = self.tokens(text[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, text.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten())


@dataclass
class Curve:
    losses: list[float] = field(default_factory=list)
    step_s: list[float] = field(default_factory=list)
    optimizer_s: list[float] = field(default_factory=list)
    held_out_loss: float = 0.0


def optimizers_for(name: str, model: Model, lr: float) -> list[torch.optim.Optimizer]:
    matrices = [param for param in model.blocks.parameters() if param.dim() == 2]
    others = [param for param in model.parameters() if not any(param is matrix for matrix in matrices)]
    rates: dict[str, Any] = {"lr": lr, "weight_decay": 0.1}
    if name == "AdamW":
        return [co.AdamW(model.parameters(), fused=True, **rates)]
    if name == "Muon":
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": others, "algorithm": "adamw"}]
        return [co.Muon(groups, fused=True, **rates, **MUON)]
    return [torch.optim.Muon(matrices, **rates, **MUON), torch.optim.AdamW(others, fused=True, **rates)]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.pretrain", description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help=f"UTF-8 text (default: {DEFAULT_CREDIT})")
    add("--steps", type=at_least(3), default=200)
    add("--width", type=at_least(4), default=128, help="a multiple of 4")
    add("--layers", type=at_least(1), default=2)
    add("--lr", type=float, default=6e-3)
    add("--device", choices=DEVICES, default="cpu")
    add("--out", type=Path, default=Path("bench-results"), help="folder for the JSON and the plot")
    arguments = parser.parse_args(argv)
    if arguments.width % 4 or not arguments.lr > 0:
        parser.error("--width must be a multiple of 4, and --lr positive")
    return exit_status("bench.pretrain", lambda: run(arguments))


def run(arguments: argparse.Namespace) -> None:
    require_compiling_enabled()
    open_device(device := arguments.device)
    blocks, held_out = split_into_blocks(list(read_text(arguments.text).encode()), LENGTH + 1, BATCH)
    prepare_output_folder(arguments.out)
    torch.manual_seed(0)
    start, batches = (
        Model(arguments.width, arguments.layers).to(device),
        draw_batches(blocks, BATCH, arguments.steps, 0),
    )
    curves = {}
    for name in ["AdamW", "Muon", *["torch's Muon"] * hasattr(torch.optim, "Muon")]:
        optimizers = optimizers_for(name, model := copy.deepcopy(start), arguments.lr)
        curves[name] = train(model, optimizers, tqdm(batches, name, leave=False, disable=None), device)
        curves[name].held_out_loss = model(held_out[:HELD_OUT].to(device)).item()
    lines = [["", "held-out loss", "optimizer ms", "whole step ms"]]
    for name, curve in curves.items():
        times = (format_ms(statistics.median(own)) for own in (curve.optimizer_s, curve.step_s))
        lines.append([name, f"{curve.held_out_loss:.3f}", *times])
    path, machine = arguments.out / f"pretrain-{device}.json", describe_machine(device)
    write_report(path, machine=machine, settings=vars(arguments), curves=curves)
    plot(curves, path.with_suffix(".png"))
    print(f"{machine}\n{align(lines)}\n\nWrote {path} and its plot")


def train(model: Model, optimizers: list[torch.optim.Optimizer], batches: Any, device: str) -> Curve:
    def backward(batch: Tensor) -> None:
        (loss := model(batch.to(device))).backward()
        curve.losses.append(loss.item())

    curve, factor = Curve(), partial(warm_up_then_cosine, steps=len(batches))
    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, factor) for optimizer in optimizers]
    for batch in batches:
        model_s = seconds_taken(partial(backward, batch), device)
        curve.optimizer_s.append(sum(seconds_taken(optimizer.step, device) for optimizer in optimizers))
        curve.step_s.append(model_s + curve.optimizer_s[-1])
        model.zero_grad()
        for schedule in schedules:
            schedule.step()
    return curve


def plot(curves: dict[str, Curve], path: Path) -> None:
    figure = Figure((9, 3.4), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for (name, curve), style in zip(curves.items(), ("-", "-", "--"), strict=False):
        smooth = [statistics.mean(curve.losses[max(0, i - 9) : i + 1]) for i in range(len(curve.losses))]
        by_step.plot(smooth, style, label=name)
        by_time.plot(list(itertools.accumulate(curve.step_s)), smooth, style)
    by_step.set(xlabel="step", ylabel="training loss, mean of 10 steps")
    by_time.set(xlabel="seconds, with compiling")
    by_step.legend()
    figure.savefig(path, dpi=110)
