"""Collectives that first move a tensor to a device that the group supports, as NCCL needs under offload."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


def device_of(group: "ProcessGroup") -> torch.device:
    """A device that the group serves. Every rank chooses the same kind, whatever tensors it has."""
    on_host = dist.get_backend(group) in ("gloo", "mpi") or not torch.accelerator.is_available()
    return torch.device("cpu") if on_host else torch.accelerator.current_accelerator()  # type: ignore[return-value]


def all_reduce(values: Tensor, op: str, group: "ProcessGroup") -> None:
    """All-reduce in place. `op` is "sum" or "max"."""
    sent = _on_group_device(values, group)
    dist.all_reduce(sent, op=dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX, group=group)
    if sent is not values:
        values.copy_(sent)


def all_gather(values: Tensor, group: "ProcessGroup") -> Tensor:
    """A stack of every rank's values."""
    sent = _on_group_device(values, group)
    received = sent.new_empty(group.size(), *sent.shape)
    dist.all_gather(list(received), sent, group)
    return received.to(values.device)


def all_to_all(flat: Tensor, sent_sizes: list[int], sizes: list[int], group: "ProcessGroup") -> Tensor:
    sent = _on_group_device(flat, group)
    received = sent.new_empty(sum(sizes))
    dist.all_to_all_single(received, sent, sizes, sent_sizes, group)
    return received.to(flat.device)


def _on_group_device(tensor: Tensor, group: "ProcessGroup") -> Tensor:
    return tensor.to(device_of(group)) if tensor.is_cpu else tensor
