"""Muon and NorMuon as plain loops over one matrix at a time, in the weights' dtype."""

import torch

QUINTIC = [(3.4445, -4.775, 2.0315)] * 5
# As published. They expect a matrix that was divided by 1.02 times its norm.
POLAR_EXPRESS = [
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
]


def iterated(matrix, rounds=QUINTIC, margin=1.0):
    """The paper's iteration, in fp64."""
    x = matrix.double() / (margin * matrix.double().norm())
    for a, b, c in rounds:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


class PlainNorMuon(torch.optim.Optimizer):
    """dion's, with its defaults and its sum for a momentum, on matrices cut into blocks of `sizes` rows."""

    def __init__(self, params, lr=0.01, weight_decay=0.01, nesterov=False, cautious=False, sizes=None):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self.nesterov, self.cautious, self.sizes = nesterov, cautious, sizes

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                matrix, grad = param.view(len(param), -1), param.grad.flatten(1)
                state = self.state[param]
                momentum = state.setdefault("momentum", torch.zeros_like(grad)).mul_(0.95).add_(grad)
                variance = state.setdefault("variance_neuron", torch.zeros_like(grad[:, :1]))
                tensors = matrix, grad + 0.95 * momentum if self.nesterov else momentum, variance
                for block in zip(*(each.split(self.sizes or len(param)) for each in tensors), strict=True):
                    self._step_block(*block, group["lr"], group["weight_decay"])

    def _step_block(self, weight, update, variance, lr, weight_decay):
        update = iterated(update, POLAR_EXPRESS, 1.02)
        variance.lerp_(update.square().mean(1, keepdim=True), 0.05)
        evened = update / (variance.sqrt() + 1e-8)
        evened *= update.norm() / evened.norm()
        weight -= lr * weight_decay * weight * (weight * evened >= 0 if self.cautious else 1)
        weight -= lr * (weight.shape[0] / weight.shape[1]) ** 0.5 * evened
