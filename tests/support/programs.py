"""Random element-wise programs with aliasing, mutation and side effects, for comparison with eager."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

# Smooth and bounded, so that rounding cannot grow into a difference. a, b, c are tensors; s is a float
# that changes between calls; n is a 0-d counter; t and u are temporaries.
STATEMENTS = [
    "{a}.mul_(s)",
    "{a}.add_({b}, alpha=-s)",
    "{a} -= 0.25 * {b}",
    "{a}.lerp_({b}, 1 - s)",
    "{a}.addcmul_({b}.tanh(), {c}.tanh(), value=s)",
    "{a}.addcdiv_({b}, {c}.abs().add_(1).sqrt(), value=-0.5)",
    "{a}.copy_({b})",
    "{a}.clamp_(-1, s)",
    "{a}.detach().mul_(0.5 ** n)",
    "torch.maximum({b}, {c}, out={a})",
    "torch._foreach_mul_([{a}, {b}], s)",
    "torch._foreach_add_([{a}, {b}], [{c}, {c}], alpha=0.5)",
    "{a}[:2].neg_()",
    "n += 1",
    "t = {a}",
    "t = {a}.clone()",
    "u = {a} * s + {b}",
    "u = torch.where({a} > 0, {a}, {b} * {a}.tanh())",
    "u = {a}.flip(0)",
    "{a}.sub_({b}.mean())",
    "results.append({a}.sum())",
    "results.append({a})",
]
# g is a gradient, which may be shared; h is in bf16; k and w are 0-d; opt is an optimizer. What is compared
# is either random or exactly on the threshold in its own dtype, so no honest rounding flips the result.
WIDER = [
    "{a}.sub_(g, alpha=s)",
    "g.mul_(s)",
    "t = g * torch.ones_like(g)",
    "u = {a} + torch.zeros_like({a})",
    "t, u = {a} * 2, {a} * 2",
    "{a}.sub_(t.div_(t.norm() + 1))",
    "u = torch.full_like({a}, s)",
    "w = {a}.square().mean().clamp(max=2)",
    "w = w * (2 - w).tanh()",
    "w += k * s",
    "w = k",
    "k.mul_(0.5)",
    "{a}.mul_(w.tanh())",
    "{a}.add_({b} * k)",
    "results.append(w)",
    "{a}.add_(torch.where(k > 0.1, {b}, -{b}), alpha=0.5)",
    "{a}.add_(torch.where(k <= limit, g, -g))",
    "{a}.add_((n * 0.1 == 0.1) * g)",
    "{a}.add_(g * (k * 10 - 1).sign())",
    "{a}.add_(h.clone().gt_(0.1))",
    "{a}.masked_fill_(h == limit, s)",
    "{a}.mul_(g.ge(0))",
    "opt.calls += 1",
    "{a}.add_(g, alpha=0.9 ** opt.calls)",
    "opt.mean = 0.5 * opt.mean + s",
    "{a}.add_(g * opt.mean)",
    "opt.kept = {a}",
    "{a}.lerp_(opt.kept, 0.25)",
    "opt.seen.append(opt.calls)",
    "opt.param_groups[0]['lr'] *= 0.5",
    "{a}.sub_(g, alpha=opt.param_groups[0]['lr'])",
]
SHARING = ("separate", "separate", "one buffer", "same tensor", "same memory")
SHARED_GRADIENTS = ("one gradient", "gradient in the same memory")
NAMES = st.sampled_from(["x", "y", "z", "t", "u"])


class Recorder(torch.optim.Optimizer):
    def __init__(self, size):
        super().__init__([torch.zeros(1)], {"lr": 0.5})
        self.calls, self.mean, self.kept, self.seen = 0, 0.25, torch.zeros(size), []


@dataclass
class Program:
    lines: list
    sharing: list  # for each call, how the inputs share memory
    sizes: tuple

    def function(self):
        body = "".join(f"        {line}\n" for line in self.lines)
        source = (
            "def program(rows, s, n, k, limit, opt):\n    results, w = [], k * 2\n"
            "    for x, y, z, g, h in rows:\n"
            f"        t, u = x + 1, y * 2\n{body}        x.add_(u, alpha=0.125)\n    return results\n"
        )
        scope = {"torch": torch, "__name__": __name__}
        exec(source, scope)
        return scope["program"]

    def run(self, function, device="cpu"):
        torch.manual_seed(0)
        n, opt, seen = torch.zeros(()), Recorder(self.sizes[0]), []
        for call, sharing in enumerate(self.sharing):
            buffers = [torch.randn(4 * size).to(device) for size in self.sizes]
            rows = [[*b.chunk(4), (torch.arange(len(b) // 4) / 10).bfloat16().to(device)] for b in buffers]
            if sharing == "separate":
                rows = [[tensor.clone() for tensor in row] for row in rows]
            elif sharing == "same tensor":
                rows[0][1] = rows[0][0]
            elif sharing == "same memory":
                rows[1][2] = rows[1][0].view(-1)
            elif sharing == "one gradient":
                rows[1][3] = rows[0][3]
            elif sharing == "gradient in the same memory":
                rows[1][3] = rows[0][3].detach()
            k = torch.tensor(0.1)
            results = function(rows, 0.3 + 0.2 * call, n, k, 0.1 if call else 0.2, opt)
            for result in (*results, opt.kept):
                result.add_(1)  # This shows which of them share memory.
            tensors = [tensor.clone() for tensor in (*results, *rows[0], *rows[1], n, k, opt.kept)]
            group = {key: value for key, value in opt.param_groups[0].items() if key != "params"}
            seen.append([tensors, opt.calls, opt.mean, list(opt.seen), group])
        return seen


def programs(wider=False):
    texts = st.sampled_from(STATEMENTS + WIDER if wider else STATEMENTS)
    lines = st.builds(lambda text, a, b, c: text.format(a=a, b=b, c=c), texts, NAMES, NAMES, NAMES)
    calls = st.lists(
        st.sampled_from(SHARING + SHARED_GRADIENTS if wider else SHARING), min_size=3, max_size=3
    )
    sizes = st.just((5, 5) if wider else (5, 8))
    return st.builds(
        Program, st.lists(lines, min_size=4 if wider else 2, max_size=8 if wider else 7), calls, sizes
    )
