"""What the frameworks' tests share: optimizers, a tiny task, and the comparison with torch.optim."""

import dataclasses

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import compiled_optim as co
from tests.support.twins import TOLERANCE

OPTIONS = {"AdamW": {"lr": 1e-2, "weight_decay": 0.1}, "SGD": {"lr": 0.1, "momentum": 0.9}}
MAX_NORM = 0.05  # Below the gradients' norm in every step, so that clipping always acts.


@dataclasses.dataclass(frozen=True)
class Choice:
    name: str = "AdamW"
    library: object = co
    compiled: bool = True
    max_grad_norm: float | None = None

    def __call__(self, params, **options):
        return self.compile(getattr(self.library, self.name)(params, **{**OPTIONS[self.name], **options}))

    def compile(self, optimizer):
        if not self.compiled:
            return optimizer
        return co.compile_step(optimizer, max_grad_norm=self.max_grad_norm, strict=True)

    def __str__(self):
        return f"{'ours' if self.library is co else 'stock'}-{self.name}"

    @property
    def uncompiled(self):
        return dataclasses.replace(self, compiled=False)

    @property
    def reference(self):
        return Choice(self.name, torch.optim, compiled=False)


def choices(*names):
    values = [Choice(name, library) for name in names for library in (co, torch.optim)]
    return pytest.mark.parametrize("choice", values, ids=str)


def scalers(test):
    """A scale that starts too high for fp16, so that the first steps are skipped, and then grows again."""
    makers = [
        lambda cls=cls: cls("cpu", init_scale=2.0**21, backoff_factor=1 / 16, growth_interval=2)
        for cls in (torch.amp.GradScaler, co.GradScaler)
    ]
    return pytest.mark.parametrize(
        ("make_scaler", "torchs_scaler"), [(maker, makers[0]) for maker in makers], ids=["torch's", "ours"]
    )(test)


class Network(torch.nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    def forward(self, inputs, labels):
        return {"loss": (self.layers(inputs).float() - labels).square().mean()}


def groups(model):
    """Decay on weights only, and a group for which nothing qualified."""
    weights, biases = ([p for p in model.parameters() if p.dim() == dims] for dims in (2, 1))
    return [{"params": weights}, {"params": []}, {"params": biases, "weight_decay": 0.0}]


def dataset():
    inputs = torch.randn(24, 4, generator=torch.Generator().manual_seed(1))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True))


def batches():
    return DataLoader(dataset(), batch_size=4)


def one_cycle(optimizer):
    """Changes beta1 or the momentum as well as the learning rate."""
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], total_steps=14)


def assert_compiled(optimizer):
    report = co.explain(optimizer)
    assert {bucket.target for bucket in report.buckets} == {"cpu"} and not report.fallbacks
    assert sum(b.tensors for b in report.buckets) == sum(len(g["params"]) for g in optimizer.param_groups)


def assert_same_training(optimizer, reference):
    """Equal weights and state, from steps that were compiled."""
    assert_compiled(optimizer)
    ours, torchs = (
        ([group["params"] for group in each.param_groups], each.state_dict()["state"])
        for each in (optimizer, reference)
    )
    assert torchs[1], "the reference never took a step"
    torch.testing.assert_close(ours, torchs, rtol=TOLERANCE[torch.float32], atol=TOLERANCE[torch.float32])
