"""Which dtypes GE ops accept, and the precision in which they compute."""

import torch

from tests.ascend.ge.graph import GraphError

KERNEL_FLOATS = {torch.float16, torch.bfloat16, torch.float32}
FLOATS = KERNEL_FLOATS | {torch.float64}
INTEGERS = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
NUMBERS = FLOATS | INTEGERS
BOOLS = {torch.bool}


def shared_dtype(tensors, accepted=None):
    """torch would promote mixed operands; GE needs an explicit Cast."""
    dtype, *others = {tensor.dtype for tensor in tensors}
    if others:
        raise GraphError("mixed dtypes")
    if accepted is not None and dtype not in accepted:
        raise GraphError(f"unsupported dtype {dtype}")
    return dtype


def widen(tensor):
    """Kernels load 16-bit floats as fp32 and round once, on store."""
    return tensor.float() if tensor.dtype in KERNEL_FLOATS else tensor
