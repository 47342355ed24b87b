"""The jobs in which an engine only calls the optimizer's `step()`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import compiled_optim as co
from bench.offload.contest import ADAMW, MAX_NORM, Side
from bench.offload.model import Weights
from bench.shared.tensors import as_parameters


def under_fsdp(weights: list[Tensor], gradients: list[Tensor]) -> tuple[Side, Side]:
    """Our `max_grad_norm`, and torch's `clip_grad_norm_` before its fused step."""
    mesh, (own, other) = init_device_mesh("cpu", (1,)), (Weights(weights), Weights(weights))
    for model in (own, other):
        fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
        model([gradient.clone() for gradient in gradients]).backward()
    ours = co.AdamW(own.parameters(), max_grad_norm=MAX_NORM, fused=True, **ADAMW)
    theirs = torch.optim.AdamW(other.parameters(), fused=True, **ADAMW)

    def clip_and_step() -> None:
        torch.nn.utils.clip_grad_norm_(other.parameters(), MAX_NORM)
        theirs.step()

    def shards(model: Any) -> Iterator[Tensor]:
        return (param.detach().to_local() for param in model.parameters())

    return Side(ours.step, lambda: shards(own), [ours]), Side(clip_and_step, lambda: shards(other))


def with_int8_state(weights: list[Tensor], gradients: list[Tensor]) -> tuple[Side, Side]:
    """From bf16 gradients to clipped bf16 weights: with a remainder and int8 state, and all in fp32."""

    def side(**storage: Any) -> Side:
        params = as_parameters(weights, gradients)
        optimizer = co.AdamW(params, max_grad_norm=MAX_NORM, fused=True, **storage, **ADAMW)

        def held() -> str:
            tensors = [t for p in params for t in (p, p.grad, *optimizer.state[p].values()) if t is not None]
            return f"{sum(t.nbytes for t in tensors) / sum(p.numel() for p in params):.1f} bytes"

        return Side(optimizer.step, lambda: map(Tensor.detach, params), [optimizer], remark=held)

    return side(master_weights="remainder", state_dtype="int8"), side(master_weights=True)


def one_for_each_tensor(weights: list[Tensor], gradients: list[Tensor]) -> tuple[Side, Side]:
    """As Megatron's `HybridDeviceOptimizer` makes them, to overlap its transfers."""

    def side(cls: Any) -> Side:
        params = as_parameters(weights, gradients)
        optimizers = [cls([param], fused=True, **ADAMW) for param in params]
        ours = optimizers if cls is co.AdamW else []
        return Side(lambda: [own.step() for own in optimizers], lambda: map(Tensor.detach, params), ours)

    return side(co.AdamW), side(torch.optim.AdamW)
