"""SOAP (Vyas et al., 2024) as a rule: Adam in the eigenbases of Shampoo's two preconditioners."""

import torch

import compiled_optim as co

# The averages of G G^T and of G^T G, and the eigenvectors of each.
LEFT, RIGHT = (lambda shape: (shape[0], shape[0])), (lambda shape: (shape[1], shape[1]))
SQUARES = {"left": LEFT, "right": RIGHT, "q_left": LEFT, "q_right": RIGHT}


class SOAPRule(co.Rule):
    state_keys = ("exp_avg", "exp_avg_sq", *SQUARES)
    state_shapes = SQUARES
    second_moments = ("exp_avg_sq",)

    @classmethod
    def param_choices(cls, param):
        return {"is_matrix": param.dim() == 2 and max(param.shape) <= 10_000}

    @classmethod
    def for_group(cls, group):
        """Vectors, and matrices with a side as long as a vocabulary, get AdamW."""
        if group["is_matrix"]:
            return super().for_group(group)
        return co.rules.AdamRule.for_group({**group, "decoupled_weight_decay": True})

    def update(
        self, param, grad, exp_avg, exp_avg_sq, left, right, q_left, q_right,
        *, lr, beta1, beta2, eps, weight_decay, frequency, step,
    ):  # fmt: skip
        t = step - 1  # The first gradient only finds the bases.
        exp_avg = torch.where(t > 0, beta1 * exp_avg + (1 - beta1) * grad, exp_avg)
        exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * (q_left.T @ grad @ q_right) ** 2
        direction = q_left @ (q_left.T @ exp_avg @ q_right / (exp_avg_sq.sqrt() + eps)) @ q_right.T
        size = lr * (1 - beta2**t).sqrt() / (1 - beta1**t)
        param = torch.where(t > 0, (param - size * direction) * (1 - lr * weight_decay), param)

        left = beta2 * left + (1 - beta2) * (grad @ grad.T)
        right = beta2 * right + (1 - beta2) * (grad.T @ grad)
        q_left, exp_avg_sq = refreshed(left, q_left, exp_avg_sq, 0, t, frequency)
        q_right, exp_avg_sq = refreshed(right, q_right, exp_avg_sq, 1, t, frequency)
        return param, exp_avg, exp_avg_sq, left, right, q_left, q_right


def refreshed(square, basis, exp_avg_sq, dim, t, frequency):
    """On every `frequency`-th step, one round of power iteration. The second moment follows its order."""
    product = square @ basis
    order = (basis * product).sum(0).argsort(descending=True)
    iterated = torch.linalg.qr(product.index_select(1, order)).Q
    new_basis = torch.where(t == 0, torch.linalg.eigh(square).eigenvectors.flip(1), iterated)
    is_due = t % frequency == 0
    return torch.where(is_due, new_basis, basis), torch.where(
        is_due, exp_avg_sq.index_select(dim, order), exp_avg_sq
    )


class SOAP(co.RuleOptimizer):
    rule = SOAPRule

    def __init__(
        self, params, lr=3e-3, betas=(0.95, 0.95), eps=1e-8, weight_decay=0.01, frequency=10, **options
    ):
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "frequency": frequency,
        }
        super().__init__(params, defaults, **options)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 4))
    inputs = torch.randn(256, 16)
    targets = (inputs @ torch.randn(16, 4)).argmax(1)
    optimizer = co.compile_step(SOAP(model.parameters(), lr=0.02), strict=True)
    for step in range(101):
        loss = torch.nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 25 == 0:
            print(f"step {step}: loss {loss:.4f}")
