"""A small transformer with explicit attention, trained by `compile_train_step` beside an eager copy."""

import copy

import torch
from torch import nn

import compiled_optim as co


class Transformer(nn.Module):
    def __init__(self, vocabulary=11, width=8):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.attention = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(3))
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))

    def forward(self, tokens):
        x = self.embedding(tokens)
        query, key, value = (project(x) for project in self.attention)
        x = x + (query @ key.transpose(1, 2) * x.shape[-1] ** -0.5).softmax(-1) @ value
        x = x + self.mlp(self.norm(x))
        return x @ self.embedding.weight.t()


def language_loss(model, tokens, targets, weight):
    return weight * nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())


class Training:
    def __init__(
        self,
        model,
        loss=language_loss,
        name="AdamW",
        *,
        target="auto",
        max_grad_norm=None,
        scaled=False,
        accumulate=1,
        capturable=False,
        strict=True,
        **options,
    ):
        self.model, self.expected, self.loss = model, copy.deepcopy(model), loss
        self.max_grad_norm, self.accumulate, self.calls = max_grad_norm, accumulate, 0
        # A larger eps, since Adam would turn rounding in a near-zero gradient into a whole step.
        options = {"lr": 0.01, **({"eps": 1e-3} if name not in ("SGD", "ASGD") else {}), **options}
        self.optimizer = getattr(co, name)(model.parameters(), capturable=capturable, **options)
        self.reference = getattr(torch.optim, name)(self.expected.parameters(), **options)
        co.compile_step(self.optimizer, target, max_grad_norm, strict)
        self.scaler = co.GradScaler(growth_interval=2, enabled=scaled)
        self.reference_scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=scaled)
        self.train = co.compile_train_step(
            lambda *b: loss(model, *b), self.optimizer, scaler=self.scaler, accumulate=accumulate
        )

    def step(self, *batch):
        actual, expected = self.train(*batch), self.loss(self.expected, *batch)
        assert not actual.requires_grad
        torch.testing.assert_close(actual, expected.detach(), rtol=1e-4, atol=1e-5)
        self.reference_scaler.scale(expected / self.accumulate).backward()
        self.calls += 1
        if self.calls % self.accumulate == 0:
            if self.max_grad_norm is not None:
                self.reference_scaler.unscale_(self.reference)
                norm = nn.utils.clip_grad_norm_(self.expected.parameters(), self.max_grad_norm)
                if norm.isfinite():
                    torch.testing.assert_close(self.optimizer.grad_norm, norm, rtol=1e-4, atol=1e-5)
            self.reference_scaler.step(self.reference)
            self.reference_scaler.update()
            self.reference.zero_grad()
            assert all(param.grad is None for param in self.model.parameters())
            for optimizer in (self.optimizer, self.reference):
                optimizer.param_groups[0]["lr"] *= 0.9

    def on_tokens(self, weights):
        device = next(self.model.parameters()).device
        for weight in weights:
            self.step(*torch.randint(11, (2, 3, 5)).to(device), torch.tensor(weight, device=device))
        return self

    def check(self):
        close = {"rtol": 1e-4, "atol": 1e-5, "check_device": False}
        torch.testing.assert_close(self.model.state_dict(), self.expected.state_dict(), **close)
        torch.testing.assert_close(
            self.optimizer.state_dict()["state"], self.reference.state_dict()["state"], **close
        )
        assert self.scaler.state_dict() == self.reference_scaler.state_dict()
        return co.explain(self.optimizer)
