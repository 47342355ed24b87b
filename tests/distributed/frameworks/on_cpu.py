"""What it takes to run Megatron and DeepSpeed on gloo. The manual lists every patch."""

import contextlib
import functools
import gc
import os
import sys
import types
import typing
from unittest.mock import MagicMock, patch

import torch
import torch.distributed as dist
import typing_extensions

import compiled_optim as co


@functools.cache
def start_megatron():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *args: None
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.current_stream = torch.cuda.default_stream = MagicMock()
    torch.cuda.stream = contextlib.nullcontext
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
    typing.override = typing_extensions.override  # New in Python 3.12.
    for kernels in ("transformer.moe.ops.paged_stash", "ssm.ops.common.causal_conv1d_varlen"):
        sys.modules[f"megatron.core.{kernels}"] = MagicMock()  # They import Triton.

    from megatron.core import optimizer, parallel_state
    from megatron.core.distributed import param_and_grad_buffer

    # gloo cannot coalesce a reduce-scatter.
    param_and_grad_buffer._coalescing_manager = lambda *args, **kwargs: contextlib.nullcontext()

    # Megatron takes the paths for Transformer Engine's optimizer only if it finds that package.
    name = "transformer_engine.pytorch.optimizers"
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].FusedAdam = co.FusedAdam
    optimizer.USING_PYTORCH_OPTIMIZER = False
    optimizer.distrib_optimizer.HAVE_APEX_OR_TE = optimizer.distrib_optimizer.USING_TE_OPTIMIZER = True
    optimizer.is_te_min_version = lambda version: True

    parallel_state.initialize_model_parallel()
    gc.freeze()  # Its checkpoints run the collector, which is slow over all that was imported.


@functools.cache
def start_megatrons_offload():
    start_megatron()
    from megatron.core.optimizer import HybridDeviceOptimizer

    torch.cuda.Stream = MagicMock
    share_out = HybridDeviceOptimizer._get_sub_optimizer_param_groups

    def as_if_on_a_device(hybrid, fraction):
        pinned = set()
        with patch.multiple(
            torch.Tensor,
            pin_memory=lambda tensor: pinned.add(tensor) or tensor,
            is_cuda=property(lambda tensor: tensor not in pinned),
        ):
            return share_out(hybrid, fraction)

    HybridDeviceOptimizer._get_sub_optimizer_param_groups = as_if_on_a_device


@functools.cache
def start_deepspeed():
    rank, world = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(DS_ACCELERATOR="cpu", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world, LOCAL_SIZE=world)

    import deepspeed

    # Otherwise it compiles collectives of its own, over shared memory.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # It asks for fast fp16 products.
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
