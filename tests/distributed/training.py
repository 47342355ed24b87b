"""Small models and data that are the same on every rank, and the comparisons between runs."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor

import compiled_optim as co
from tests.distributed.ranks import WORLD

FP8 = torch.float8_e4m3fn
# For bf16 weights. Each is a kind to compile, so every file uses these same ones.
STORAGE = {
    "master": (co.AdamW, {"master_weights": True}),
    "remainder_fp8": (co.AdamW, {"master_weights": "remainder", "state_dtype": FP8}),
    "stochastic": (co.AdamW, {"stochastic_rounding": True}),
    "fused_remainder": (co.FusedAdam, {"master_weights": True, "store_param_remainders": True}),
    "fused_scaled": (
        co.FusedAdam,
        {
            "master_weights": True,
            "master_weight_dtype": torch.float16,
            "exp_avg_dtype": torch.uint8,
            "exp_avg_sq_dtype": torch.float16,
        },
    ),
}
ADAM = {"lr": 1e-2, "weight_decay": 0.1}


@functools.cache
def mesh(*shape):
    return init_device_mesh("cpu", shape or (WORLD,), mesh_dim_names=("x", "y")[: len(shape) or 1])


def network(dtype=torch.float32, seed=0):
    """Over two ranks, 7 rows split unevenly and 1 row leaves a shard empty."""
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(6, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1)).to(dtype)


def sharded(model, **options):
    for module in (model[0], model[2], model):
        fully_shard(module, **{"mesh": mesh(), **options})
    return model


def flattened(use_orig_params, **options):
    """The network under FSDP1."""
    device = torch.device("cpu")
    return FullyShardedDataParallel(network(), device_id=device, use_orig_params=use_orig_params, **options)


class Descent(torch.optim.Optimizer):
    """SGD with a rate of 0.1, whose step is not ours."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            if param.grad is not None:
                param.copy_(param - 0.1 * param.grad)


def batch(step, rank):
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(WORLD * step + rank))


def loss(model, step, rank=None):
    inputs = batch(step, dist.get_rank() if rank is None else rank)
    return (model(inputs.to(next(model.parameters()).dtype)).float() - 1).square().mean()


def train(model, optimizer, steps):
    for step in steps:
        loss(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()


def train_alone(model, optimizer, steps, max_norm=None):
    """The reference: one process that sees every rank's batch. Returns the last norm."""
    norm = None
    for step in steps:
        for rank in range(WORLD):
            (loss(model, step, rank) / WORLD).backward()
        if max_norm is not None:
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            assert norm > max_norm
        optimizer.step()
        optimizer.zero_grad()
    return norm


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def assert_close(tensors, expected):
    torch.testing.assert_close(list(map(whole, tensors)), list(map(whole, expected)), rtol=1e-5, atol=1e-6)


def assert_equal(tensors, expected):
    torch.testing.assert_close(list(map(whole, tensors)), list(map(whole, expected)), rtol=0, atol=0)


def assert_same_on_all_ranks(tensors):
    own = torch.cat([tensor.detach().reshape(-1).view(torch.uint8) for tensor in tensors])
    copies = [torch.empty_like(own) for _ in range(WORLD)]
    dist.all_gather(copies, own)
    assert torch.equal(*copies)


def assert_ran_on(optimizer, target="cpu"):
    """Every element that this rank holds went through `target`."""
    report = co.explain(optimizer)
    params = [p for group in getattr(optimizer, "optim", optimizer).param_groups for p in group["params"]]
    held = sum((p.to_local() if isinstance(p, DTensor) else p).numel() for p in params)
    assert report.fallbacks == (), report
    assert {bucket.target for bucket in report.buckets} == {target}, report
    assert sum(bucket.elements for bucket in report.buckets) == held, report


def state_tensors(optimizer):
    return [value for state in optimizer.state.values() for _, value in sorted(state.items())]


def assert_step_is_skipped(way, scaler, optimizer, params, before):
    if way == "unscale_":
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert_equal(params, before)
    assert scaler.get_scale() == 2.0**15 if scaler.is_enabled() else optimizer.skipped_steps == 1
