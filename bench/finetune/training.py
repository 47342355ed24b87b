"""One copy of a language model, trained by one optimizer, with its losses and times."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bench.shared.agreement import MASTER
from compiled_optim.measure.timing import seconds_taken

WEIGHT_DECAY = 0.1
WARM_UP_SHARE = 0.1
EVALUATION_BATCH_TOKENS = 1024

OptimizerFactory = Callable[..., torch.optim.Optimizer]


def parameter_groups(model: torch.nn.Module) -> list[dict[str, Any]]:
    """Matrices decay; biases and normalisation gains do not."""
    return [
        {"params": [param for param in model.parameters() if param.ndim >= 2], "weight_decay": WEIGHT_DECAY},
        {"params": [param for param in model.parameters() if param.ndim < 2], "weight_decay": 0.0},
    ]


def warm_up_then_cosine(step: int, steps: int) -> float:
    warm_up = math.ceil(steps * WARM_UP_SHARE)
    if step < warm_up:
        return (step + 1) / (warm_up + 1)
    return 0.5 * (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up)))


class Training:
    def __init__(
        self,
        model: torch.nn.Module,
        make_optimizer: OptimizerFactory,
        lr: float,
        steps: int,
        device: str,
        weights: torch.dtype = torch.float32,
        arithmetic: torch.dtype = torch.float32,
    ) -> None:
        self.model = model.to(device)
        # Not the buffers: rotary frequencies do not survive bf16.
        for param in self.model.parameters():
            param.data = param.data.to(weights)
        self.arithmetic = arithmetic
        self.device = device
        self.optimizer = make_optimizer(parameter_groups(self.model), lr=lr)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, partial(warm_up_then_cosine, steps=steps)
        )
        self.optimizer_step: Callable[[], object] = self.optimizer.step
        self.losses: list[float] = []
        self.optimizer_s: list[float] = []
        self.whole_step_s: list[float] = []

    def load_masters(self, original: torch.nn.Module) -> None:
        """Starts the masters from the fp32 model, as mixed-precision training does.

        Masters made from the bf16 weights all start half a spacing away from changing them. Until they get
        there the gradients do not see them move, and they overshoot, which a short run has no time to undo.
        """
        checkpoint = self.optimizer.state_dict()
        weights = [param.detach() for group in parameter_groups(original) for param in group["params"]]
        for index, weight in enumerate(weights):
            moments = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            checkpoint["state"][index] = {"step": torch.tensor(0.0), **moments, MASTER: weight.clone()}
        self.optimizer.load_state_dict(checkpoint)

    def step(self, batch: torch.Tensor, dropout_seed: int) -> None:
        self.model.train()
        torch.manual_seed(dropout_seed)
        start = time.perf_counter()
        weights = {name: param.to(self.arithmetic) for name, param in self.model.named_parameters()}
        loss = self._loss(batch, weights)
        loss.backward()
        self.optimizer_s.append(seconds_taken(self.optimizer_step, self.device))
        self.scheduler.step()
        self.optimizer.zero_grad()
        self.whole_step_s.append(time.perf_counter() - start)
        self.losses.append(loss.item())

    @torch.no_grad()
    def evaluate(self, blocks: torch.Tensor, masters: bool = False) -> float:
        """In fp32 whatever the weights are, so that the loss shows the weights and not the arithmetic."""
        self.model.eval()
        weights = {
            name: self._master(param) if masters else param.float()
            for name, param in self.model.named_parameters()
        }
        batches = blocks.split(max(1, EVALUATION_BATCH_TOKENS // blocks.shape[1]))
        return sum(self._loss(batch, weights).item() * len(batch) for batch in batches) / len(blocks)

    @property
    def has_masters(self) -> bool:
        return bool(self.optimizer.defaults.get("master_weights"))

    def _master(self, param: torch.Tensor) -> torch.Tensor:
        master = self.optimizer.state.get(param, {}).get(MASTER, param)
        if master.is_floating_point():
            return master.float()
        # A remainder is the signed difference between the master's bits and the weight's.
        return (param.float().view(torch.int32) + master).view(torch.float32)

    def _loss(self, batch: torch.Tensor, weights: dict[str, torch.Tensor]) -> torch.Tensor:
        tokens = batch.to(self.device)
        inputs = {"input_ids": tokens[:, :-1], "use_cache": False}
        logits = torch.func.functional_call(self.model, weights, kwargs=inputs).logits.float()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
