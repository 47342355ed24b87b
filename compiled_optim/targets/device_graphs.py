"""Whether a CUDA or NPU graph is being recorded."""

import sys

import torch

# By the type of device, the name of the class in its module.
GRAPH_TYPES = {"cuda": "CUDAGraph", "npu": "NPUGraph"}


def is_recording() -> bool:
    """Whether the current stream records its work. Asking starts no device, and every step asks."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return True
    npu = sys.modules.get("torch.npu")
    return npu is not None and npu.is_initialized() and npu.is_current_stream_capturing()
