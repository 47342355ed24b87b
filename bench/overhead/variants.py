"""Host time of the steps that have more to check than plain AdamW's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

import compiled_optim as co
from bench.shared.case import Case
from bench.shared.storage import STORAGE
from bench.shared.tensors import as_parameters, flip, random_gradients, random_weights
from compiled_optim.measure.timing import Timing, time_interleaved

_VARIANTS: dict[str, tuple[Any, dict[str, Any]]] = {
    "AdamW": (co.AdamW, {}),
    "NAdam": (co.NAdam, {}),
    "ASGD": (co.ASGD, {}),
    **{name: (co.AdamW, STORAGE[name]) for name in ("remainder", "stochastic-bf16", "stochastic-int8")},
    "DTensors": (co.AdamW, {}),
}


def time_variants(case: Case, rounds: int | None) -> dict[str, Timing]:
    """Each variant's step on the tensors of `case`, the first being plain AdamW's."""
    steps, gradients = {}, []
    with _one_rank(case.device) as spread:
        for name, (cls, options) in _VARIANTS.items():
            dtype = torch.bfloat16 if options else torch.float32
            weights = [weight.to(dtype) for weight in random_weights(case)]
            own = [gradient.to(dtype) for gradient in random_gradients(case)]
            gradients += own
            if name == "DTensors":
                weights, own = list(map(spread, weights)), list(map(spread, own))
            optimizer = co.compile_step(cls(as_parameters(weights, own), **options), case.target, strict=True)
            steps[name] = optimizer.step
            optimizer.step()
        return time_interleaved(steps, case.device, lambda: flip(gradients), rounds)


@contextmanager
def _one_rank(device: str) -> Iterator[Any]:
    """Gives a function that makes a DTensor of a tensor."""
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh(device, (1,))
        yield lambda tensor: DTensor.from_local(tensor, mesh, [Shard(0)])
    finally:
        dist.destroy_process_group()
