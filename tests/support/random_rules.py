"""Random rules with reductions, and a check of their steps against `Rule.update` on plain tensors."""

import math
import os

import torch
from hypothesis import strategies as st

import compiled_optim as co

TIMES = int(os.environ.get("COMPILED_OPTIM_TEST_PROGRAMS", "1"))
REDUCTIONS = {
    "sum": lambda x, dims, keep: x.sum(dims, keep) * 0.01,
    "mean": lambda x, dims, keep: x.mean(dims, keep),
    "amax": lambda x, dims, keep: x.amax(dims, keep),
    "amin": lambda x, dims, keep: x.amin(dims, keep),
    "var": lambda x, dims, keep: x.var(dims, correction=0, keepdim=keep),
    "norm": lambda x, dims, keep: torch.linalg.vector_norm(x, 2, dims, keep) * 0.1,
    "count": lambda x, dims, keep: (x > 0.123).sum(dims, keep).to(x.dtype) * 0.01,
}
DIMS = [None, (-1,), (-2,), (-2, -1), (0,)]
UNARY = {
    "abs": torch.abs,
    "relu": torch.relu,
    "root": lambda x: (x * x + 1).sqrt(),
    "whole norm": lambda x: x / (1 + x.flatten().norm()),
    "size": lambda x: x * x.numel() ** -0.25,
    "cumsum": lambda x: x.cumsum(-1) * 0.1,
}
BINARY = {
    "add": torch.add,
    "mul": lambda x, y: (x * y).clamp(-3, 3),
    "maximum": torch.maximum,
    "divide": lambda x, y: x / (y.abs() + 1),
}
# Each op's operands count back from the latest value. The first values are the rule's arguments.
_back = st.integers(0, 6)
_reduce = st.tuples(st.sampled_from(list(REDUCTIONS)), _back, st.sampled_from(DIMS), st.booleans())
_binary = st.tuples(st.sampled_from(list(BINARY)), _back, _back)
_op = st.one_of(_reduce, _binary, _reduce, _binary, st.tuples(st.sampled_from(list(UNARY)), _back))
programs = st.tuples(st.lists(_op, min_size=3, max_size=8), st.tuples(_back, _back, _back, _back))
_shape = st.lists(st.sampled_from([1, 2, 3, 8, 35, 70]), min_size=2, max_size=4).map(tuple)
shape_lists = st.lists(_shape.filter(lambda shape: math.prod(shape) < 8000), min_size=2, max_size=3)


def optimizer_of(direction):
    class Rule(co.Rule):
        def update(self, param, grad, *, lr):
            return (param - lr * direction(grad),)

    return type("Optimizer", (co.RuleOptimizer,), {"rule": Rule})


def rule_of(program):
    ops, (for_whole, for_rows, for_columns, for_tensor) = program

    class RandomRule(co.Rule):
        state_keys = ("whole", "rows", "columns", "tensor")
        state_shapes = {"rows": "rows", "columns": "columns", "tensor": "tensor"}  # noqa: RUF012

        def update(self, param, grad, whole, rows, columns, tensor, *, lr):
            values = [tensor, columns, rows, whole, lr * tensor, param, grad]
            for name, back, *rest in ops:
                x = values[-1 - back]
                if name in BINARY:
                    values.append(BINARY[name](x, values[-1 - rest[0]]))
                elif name in UNARY:
                    values.append(UNARY[name](x))
                elif rest[0] is None or x.dim() < 2:
                    values.append(REDUCTIONS[name](x, None, False))
                else:
                    reduced = REDUCTIONS[name](x, *rest)
                    for dim in () if rest[1] else sorted(rest[0], reverse=True):
                        reduced = reduced.unsqueeze(dim)
                    values.append(reduced)

            def joined(old, back, dims):
                value = values[-1 - back]
                return 0.5 * old + (value.mean(dims, keepdim=True) if value.dim() else value)

            new_rows, new_columns = joined(rows, for_rows, -1), joined(columns, for_columns, -2)
            new_whole = param if for_whole < 2 else whole + values[-1 - for_whole]
            new_param = param - lr * (values[-1] + values[-2] + grad)
            return new_param, new_whole, new_rows, new_columns, values[-1 - for_tensor].mean()

    return RandomRule


def check_rule(program, shapes, target, steps=2):
    """In fp64, where no comparison is close enough to go either way."""
    torch.manual_seed(0)
    rule, lr = rule_of(program), torch.tensor(0.25, dtype=torch.float64)
    params = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    optimizer = type("Random", (co.RuleOptimizer,), {"rule": rule})(params, {"lr": 0.25})
    co.compile_step(optimizer, target, strict=True)
    small = [[p, p[..., :1], p[..., :1, :], p.sum()] for p in params]
    rows = [[p.clone(), *map(torch.zeros_like, like)] for p, like in zip(params, small, strict=True)]
    for _ in range(steps):
        for param, row in zip(params, rows, strict=True):
            param.grad = torch.randn_like(param)
            row[:] = rule().update(row[0], param.grad, *row[1:], lr=lr)
        optimizer.step()
    found = [[param, *map(optimizer.state[param].get, rule.state_keys)] for param in params]
    torch.testing.assert_close(found, rows, rtol=1e-9, atol=1e-9)
