"""Random element-wise programs with aliasing and mutation, for comparison with eager."""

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
NAMES = st.sampled_from(["x", "y", "z", "t", "u"])
statements = st.builds(
    lambda text, a, b, c: text.format(a=a, b=b, c=c), st.sampled_from(STATEMENTS), NAMES, NAMES, NAMES
)


@dataclass
class Program:
    lines: list
    sharing: list  # for each call, how the inputs share memory

    def function(self):
        body = "".join(f"        {line}\n" for line in self.lines)
        source = (
            "def program(rows, s, n):\n    results = []\n    for x, y, z in rows:\n"
            f"        t, u = x + 1, y * 2\n{body}        x.add_(u, alpha=0.125)\n    return results\n"
        )
        scope = {"torch": torch, "__name__": __name__}
        exec(source, scope)
        return scope["program"]

    def run(self, function, device="cpu"):
        torch.manual_seed(0)
        n, seen = torch.zeros(()), []
        for call, sharing in enumerate(self.sharing):
            buffers = [torch.randn(3 * size).to(device) for size in (5, 8)]
            rows = [list(buffer.chunk(3)) for buffer in buffers]
            if sharing == "separate":
                rows = [[tensor.clone() for tensor in row] for row in rows]
            elif sharing == "same tensor":
                rows[0][1] = rows[0][0]
            elif sharing == "same memory":
                rows[1][2] = rows[1][0].view(-1)
            results = function(rows, 0.3 + 0.2 * call, n)
            seen.append([tensor.clone() for tensor in (*results, *rows[0], *rows[1], n)])
        return seen


def programs(sharing=("separate", "separate", "one buffer", "same tensor", "same memory")):
    calls = st.lists(st.sampled_from(sharing), min_size=3, max_size=3)
    return st.builds(Program, st.lists(statements, min_size=2, max_size=7), calls)
