"""Convolution and pooling on NCHW images. These are torch's own: only their wiring is under test."""

import torch

from tests.ascend.ge.graph import GraphError
from tests.ascend.ge.ops.dtypes import KERNEL_FLOATS, shared_dtype
from tests.ascend.ge.ops.registry import op

functional = torch.nn.functional


def window(strides, pads, dilations, groups, data_format, offset_x=0):
    if data_format != "NCHW" or pads[::2] != pads[1::2] or offset_x:
        raise GraphError("only NCHW with symmetric padding is modelled")
    return strides[2:], pads[::2], dilations[2:], groups


@op("Conv2D")
def convolve(x, filter, bias=None, offset_w=None, **attrs):
    shared_dtype([x, filter], KERNEL_FLOATS)
    return functional.conv2d(x, filter, bias, *window(**attrs))


@op("Conv2DBackpropInput", index_operands=[0])
def input_grad(input_size, filter, grad, **attrs):
    shared_dtype([filter, grad], KERNEL_FLOATS)
    return torch.nn.grad.conv2d_input(input_size, filter, grad, *window(**attrs))


@op("Conv2DBackpropFilter", index_operands=[1])
def filter_grad(x, filter_size, grad, **attrs):
    shared_dtype([x, grad], KERNEL_FLOATS)
    return torch.nn.grad.conv2d_weight(x, filter_size, grad, *window(**attrs))


def pooling(ksize, strides, pads, dilation, ceil_mode, dtype):
    """Whatever the layout, these attributes are in the order NHWC."""
    return ksize[1:3], strides[1:3], pads[1:3], dilation[1:3], ceil_mode


@op("MaxPoolWithArgmaxV1")
def max_pool(x, **attrs):
    pooled, indices = torch.ops.aten.max_pool2d_with_indices(x, *pooling(**attrs))
    return pooled, ~indices  # On the chip it is a packed mask, which only the op below can read.


@op("MaxPoolGradWithArgmaxV1")
def max_pool_grad(x, grad, argmax, **attrs):
    shared_dtype([x, grad], KERNEL_FLOATS)
    return torch.ops.aten.max_pool2d_with_indices_backward(grad, x, *pooling(**attrs), ~argmax)
