"""Optimizers that torch lacks, as plain loops in fp64 that share no code with ours."""

import torch


class _PlainMoments(torch.optim.Optimizer):
    def __init__(self, params, **options):
        super().__init__(params, {"betas": (0.9, 0.999), "bias_correction": True, **options})

    def direction(self, group, param, step):
        """Adam's, with the decay."""
        state, (beta1, beta2), grad = self.state[param], group["betas"], param.grad.double()
        mean = beta1 * state.get("exp_avg", 0) + (1 - beta1) * grad
        square = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * grad * grad
        state.update(exp_avg=mean.to(param.dtype), exp_avg_sq=square.to(param.dtype))
        root = (square / (1 - beta2**step)).sqrt()
        return mean / (1 - beta1**step) / (root + group["eps"]) + group["weight_decay"] * param.double()


class PlainLamb(_PlainMoments):
    """A group without decay is not scaled, and nor is a tensor with a norm of zero."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                step = self.state[param]["step"] = self.state[param].get("step", torch.zeros(())) + 1
                update = self.direction(group, param, int(step))
                if group["weight_decay"] and param.any() and update.any():
                    update *= param.double().norm() / update.norm()
                param -= float(group["lr"]) * update


class PlainFusedAdam(_PlainMoments):
    """AdamW with a count for each group."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"] = int(group.get("step", 0)) + 1
            for param in (param for param in group["params"] if param.grad is not None):
                param -= float(group["lr"]) * self.direction(group, param, group["step"])
