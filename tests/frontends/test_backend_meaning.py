"""Programs whose meaning a compiler easily changes: each must do through the backend what it does eagerly."""

import copy

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import compiled_optim as co
from compiled_optim.frontends.dynamo.graph_outputs import unalias_outputs
from tests.support.twins import Twins, parameters


def same_as_eager(program, *calls, target="auto"):
    compiled = torch.compile(program, backend="compiled_optim", options={"target": target}, fullgraph=True)
    for inputs in calls:
        outcomes = []
        for function in (compiled, program):
            torch.manual_seed(0)
            own = copy.deepcopy(inputs)
            results = function(*own) or []
            for result in results:
                result.add_(1)  # This shows which of them share memory.
            outcomes.append((results, own))
        torch.testing.assert_close(*outcomes, rtol=0, atol=0, check_stride=True)


def test_temporaries_and_results_have_memory_of_their_own():
    def program(p, g, m):
        update, old = g * torch.ones_like(g), m + torch.zeros_like(m)
        total = m.add_(1).sum()
        p.sub_(update.div_(update.abs().sum()))
        return [old, total, g * 1, g.flip(0), g.flip(0)]

    same_as_eager(program, [torch.zeros(4), torch.ones(4), torch.ones(4)])


def test_results_that_a_compiler_has_merged_are_parted():
    def program(x):
        first = x * 1
        return first, first[1:], x + 0, x[:1]

    x = torch.zeros(3)
    gm = make_fx(program, tracing_mode="fake")(x)
    first, view, second, of_input = unalias_outputs(gm)(lambda x: (x, x[1:], x, x[:1]))(x)
    for amount, tensor in zip((1, 2, 4, 8), (first, view, second, of_input), strict=True):
        tensor.add_(amount)
    assert (x.tolist(), first.tolist(), second.tolist()) == ([8, 0, 0], [1, 3, 3], [4, 4, 4])


def test_inputs_that_come_to_share_memory_in_a_graph_with_no_chain():
    def program(a, b):
        a[:] = a.flip(0)
        return b.cumsum(0)

    compiled, shared = torch.compile(program, backend="compiled_optim"), torch.arange(3.0)
    compiled(torch.ones(3), torch.ones(3))
    with pytest.warns(co.FallbackWarning, match="share memory"):
        assert compiled(shared, shared.detach()).tolist() == [2, 3, 3]


@pytest.mark.filterwarnings("ignore:.*Inductor refuses:compiled_optim.FallbackWarning")
def test_parts_of_one_buffer_that_are_not_all_views():
    def program(a, b, c):
        a.copy_(b.flip(0) + c)

    a, b, c = (buffer := torch.arange(6.0)).chunk(3)
    torch.compile(program, backend="compiled_optim")(a, b, c.detach())
    assert buffer.tolist() == [7, 7, 2, 3, 4, 5]


def test_scalars_keep_their_own_precision():
    def program(p, g, tenth, limit, count):
        p.add_(g * (tenth > 0.1)).add_(g * (tenth <= limit), alpha=2)
        p.add_(g * (tenth * 0.7 * 100).floor(), alpha=4).add_(g * ((tenth + 1e-10) - tenth), alpha=1e12)
        p.add_(g * (count > 2**24 + limit), alpha=64)

    inputs = torch.zeros(3), torch.ones(3), torch.tensor(0.1)
    same_as_eager(program, *([*inputs, limit, torch.tensor(2**24 + 1)] for limit in (0.2, 0.1)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_operands_are_rounded_where_torch_rounds_them(dtype):
    def program(p, wide, x, tenth):
        p.add_(x.clone().ne_(0.1)).add_(x.clone().eq_(tenth), alpha=2)
        torch.mul(x, x, out=wide)

    x = torch.tensor([0.1, 0.3], dtype=dtype)
    same_as_eager(program, [torch.zeros(2, dtype=dtype), torch.zeros(2), x, torch.tensor(0.1)])


@pytest.mark.parametrize("target", ["eager", "cpu"])
def test_the_product_in_addcmul_is_not_rounded_to_16_bits(target):
    def program(v, g):
        v.addcmul_(g, g, value=0.5)

    same_as_eager(program, [torch.zeros(2), torch.tensor([300, 2.0**-14]).half()], target=target)


def test_inductor_rounds_draws_and_scales_as_eager_does():
    def program(x, a):
        # Scaled up, so that the difference outlasts the 1 that is added to each result.
        return [((x + 2.0**-10) - x).cumsum(0) * 1024, torch.randn(3), (a @ a).add(a, alpha=0.5)]

    same_as_eager(program, [torch.ones(3, dtype=torch.bfloat16), torch.ones(3, 3)])


def test_an_op_on_a_changing_float_keeps_its_strides():
    def program(x, mask, s):
        rows = torch.full_like(x, s, memory_format=torch.contiguous_format)
        return [torch.full_like(x, s), rows, x.masked_fill(mask, s), torch.lerp(rows, x, s)]

    x = torch.arange(6.0).view(2, 3).t()
    same_as_eager(program, *([x, x > 2, s] for s in (0.5, 0.25, 0.75)), target="eager")


def test_inference_mode_covers_what_it_did():
    def program(p, count, s):
        with torch.inference_mode():
            p.add_(count.add_(1), alpha=s)

    compiled = torch.compile(program, backend="compiled_optim", options={"target": "eager"})
    with torch.inference_mode():
        p, count = torch.zeros(2), torch.zeros(())
    for s in (1.0, 2.0, 4.0):
        compiled(p, count, s)
    assert p.tolist() == [17, 17]


def test_nothing_leaves_a_function_transform():
    def program(p, x):
        p.sub_(torch.func.vmap(torch.func.grad(lambda row: (row * 2).square().sum()))(x))

    same_as_eager(program, [torch.zeros(2, 3), torch.ones(2, 3)], target="eager")


def test_a_float_that_inductor_works_out_reaches_a_kernel():
    def program(p, g):
        p.sub_(g, alpha=0.5 ** g.shape[0] / (g[1:].shape[0] + 1))
        return [g.cumsum(0)]

    same_as_eager(program, *([torch.zeros(n), torch.ones(n)] for n in (4, 8)))


def test_dividing_a_float_by_zero_raises_before_anything_is_written():
    compiled, p = torch.compile(lambda p, s: p.add_(1 / s), backend="compiled_optim"), torch.zeros(2)
    compiled(p, 0.5)
    compiled(p, 0.25)
    with pytest.raises((ZeroDivisionError, RuntimeError), match="by zero"):
        compiled(p, 0.0)
    assert p.tolist() == [6, 6]


def test_a_scalar_that_is_read_early_and_late():
    def program(p, g, other):
        total = other * 2
        view = total[None]
        p.add_(g * total)
        for part in g.unbind():
            total += part.sum()
        p.add_(g * total)
        return [view * 1]

    same_as_eager(program, [torch.zeros(8), torch.ones(8), torch.tensor(1.0)], target="eager")


def test_torchs_own_counts_are_worked_on_in_fp64_as_they_are_eagerly():
    """In fp32, this beta2 puts RAdam on the wrong side of its threshold."""
    twins = Twins("RAdam", parameters([(5,)]), target=None, library=torch.optim, betas=(0.9, 0.99999))
    twins.run = torch.compile(twins.optimizer.step, backend="compiled_optim")
    twins.step(8).check()


def test_a_constant_that_inductor_compares_with_16_bit_values():
    def program(x):
        return [(x == 0.2).cumsum(0), torch.lt(x, 0.3).cumsum(0)]

    same_as_eager(program, [torch.tensor([0.1, 0.2, 0.3, 0.2988], dtype=torch.bfloat16)])
