"""Training runs. Each is saved as it ends, so that a sweep can be resumed."""

import argparse
import json
import math
import zlib
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from bench.finetune.corpus import draw_batches, read_text, split_into_blocks
from bench.finetune.training import WARM_UP_SHARE, warm_up_then_cosine
from bench.pretrain.model import LENGTH, Model
from bench.pretrain.optimizers import ENTRIES

BATCH, HELD_OUT = 16, 128


class Run(NamedTuple):
    lr: float
    losses: list[float]
    held_out_loss: float


class Runs:
    def __init__(self, arguments: argparse.Namespace) -> None:
        text = read_text(arguments.text).encode()
        self.blocks, self._held_out = split_into_blocks(list(text), LENGTH + 1, BATCH)
        self._arguments = arguments
        size = f"{arguments.layers}x{arguments.width}-{arguments.steps}"
        self._folder = arguments.out / f"pretrain-{arguments.device}-{size}-{zlib.crc32(text):08x}"

    def model(self, seed: int) -> Model:
        torch.manual_seed(seed)
        return Model(self._arguments.width, self._arguments.layers).to(self._arguments.device)

    def get(self, name: str, lr: float, seed: int) -> Run:
        path = self._folder / f"{name}-lr{lr:g}-seed{seed}.json"
        if self._arguments.resume and path.exists():
            return Run(**json.loads(path.read_text()))
        run = self._train(name, lr, seed)
        self._folder.mkdir(exist_ok=True)
        (unfinished := path.with_suffix(".part")).write_text(json.dumps(run._asdict()))
        unfinished.replace(path)
        return run

    def _train(self, name: str, lr: float, seed: int) -> Run:
        entry, model, steps = ENTRIES[name], self.model(seed), self._arguments.steps
        optimizers, device = entry.build(model, lr), self._arguments.device
        factor = partial(warm_up_then_cosine if entry.is_scheduled else _warm_up, steps=steps)
        schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, factor) for optimizer in optimizers]
        losses: list[Tensor] = []
        batches = draw_batches(self.blocks, BATCH, steps, seed)
        set_mode(optimizers, "train")
        for batch in tqdm(batches, f"{entry.label}, lr {lr:g}, seed {seed}", leave=False, disable=None):
            (loss := model(batch.to(device))).backward()
            losses.append(loss.detach())
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                optimizer.step()
                schedule.step()
            model.zero_grad()
        set_mode(optimizers, "eval")
        return Run(lr, torch.stack(losses).tolist(), model(self._held_out[:HELD_OUT].to(device)).item())


def set_mode(optimizers: list[torch.optim.Optimizer], mode: str) -> None:
    """A schedule-free optimizer has one set of weights to train, and another to evaluate."""
    for optimizer in optimizers:
        if hasattr(optimizer, mode):
            getattr(optimizer, mode)()


def _warm_up(step: int, steps: int) -> float:
    return warm_up_then_cosine(min(step, math.ceil(steps * WARM_UP_SHARE)), steps)
