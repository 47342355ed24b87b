"""A small transformer's ops. These are torch's own: only their wiring and order are under test."""

import torch

from tests.ascend.ge.ops.registry import op

aten = torch.ops.aten
REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}


@op("SoftmaxV2")
def softmax(x, *, axes, half_to_float):
    return x.softmax(*axes)


@op("SoftmaxGrad")
def softmax_grad(softmax, grad, *, axes):
    return aten._softmax_backward_data(grad, softmax, *axes, softmax.dtype)


@op("LogSoftmaxV2")
def log_softmax(x, *, axes):
    return x.log_softmax(*axes)


@op("LogSoftmaxGrad")
def log_softmax_grad(grad, x, *, axis):
    return aten._log_softmax_backward_data(grad, x, *axis, x.dtype)


@op("LayerNormV4", index_operands=(1,))
def layer_norm(x, shape, gamma, beta, *, epsilon):
    return aten.native_layer_norm(x, shape, gamma, beta, epsilon)


@op("LayerNormGradV3")
def layer_norm_grad(dy, x, rstd, mean, gamma):
    return aten.native_layer_norm_backward(dy, x, gamma.shape, mean, rstd, gamma, gamma, [True] * 3)


@op("NLLLoss")
def nll_loss(x, target, weight=None, *, reduction, ignore_index):
    return aten.nll_loss_forward(x, target.long(), weight, REDUCTIONS[reduction], ignore_index)


@op("NLLLossGrad")
def nll_loss_grad(x, grad, target, weight, total_weight, *, reduction, ignore_index):
    return aten.nll_loss_backward(
        grad, x, target.long(), weight, REDUCTIONS[reduction], ignore_index, total_weight
    )


@op("EmbeddingDenseGrad")
def embedding_grad(grad, indices, *, num_weights, padding_idx, scale_grad_by_freq):
    return aten.embedding_dense_backward(grad, indices.long(), num_weights, padding_idx, scale_grad_by_freq)


@op("LogSigmoidGrad")
def log_sigmoid_grad(grad, x):
    return grad * (-x).sigmoid()
