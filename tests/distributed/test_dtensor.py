"""DTensors made by hand, with given gradients, beside the same tensors unsharded."""

from unittest import mock

import lion_pytorch
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import compiled_optim as co
from compiled_optim.step.native_scan import NativeScan
from compiled_optim.step.prepare import Planner
from tests.distributed.ranks import on_two_ranks
from tests.distributed.training import (
    ADAM,
    STORAGE,
    assert_close,
    assert_equal,
    assert_ran_on,
    assert_same_on_all_ranks,
    mesh,
    state_tensors,
    whole,
)
from tests.support.mid_graph import mid_graph

# The weight's shape, the mesh's, the weight's placements and the gradient's. No mesh is a plain tensor.
LAYOUTS = {
    "even": ((4, 3), (2,), [Shard(0)], [Shard(0)]),
    "uneven": ((5, 3), (2,), [Shard(0)], [Shard(0)]),
    "empty": ((1, 3), (2,), [Shard(0)], [Shard(0)]),
    "columns": ((3, 5), (2,), [Shard(1)], [Shard(1)]),
    "replicated": ((3, 2), (2,), [Replicate()], [Replicate()]),
    "scalar": ((), (2,), [Replicate()], [Replicate()]),
    "partial": ((3, 2), (2,), [Replicate()], [Partial()]),
    "partial_to_shard": ((5, 2), (2,), [Shard(0)], [Partial()]),
    "replicated_to_shard": ((5, 2), (2,), [Shard(0)], [Replicate()]),
    "plain": ((2, 3), None, None, None),
    "2d_replicas": ((5, 3), (2, 1), [Replicate(), Shard(0)], [Replicate(), Shard(0)]),
    "2d_shards": ((5, 3), (1, 2), [Shard(0), Shard(1)], [Shard(0), Shard(1)]),
}
RULES = {
    "AdamW": (co.AdamW, torch.optim.AdamW, ADAM),
    "torch_AdamW": (torch.optim.AdamW, torch.optim.AdamW, ADAM),
    "FusedAdam": (co.FusedAdam, torch.optim.AdamW, ADAM),
    "SGD": (co.SGD, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.1}),
    "NAdam": (co.NAdam, torch.optim.NAdam, {}),
    "Adagrad": (co.Adagrad, torch.optim.Adagrad, {"initial_accumulator_value": 0.1}),
    "Rprop": (co.Rprop, torch.optim.Rprop, {}),
    "Lion": (co.Lion, lion_pytorch.Lion, ADAM),
}


def spread(tensor, mesh_shape, placements):
    if mesh_shape is None:
        return tensor.clone()
    if placements == [Partial()]:
        # Unequal parts of opposite sign, whose norms say nothing of the sum's.
        return DTensor.from_local(tensor * (2, -1)[dist.get_rank()], mesh(*mesh_shape), placements)
    return distribute_tensor(tensor.clone(), mesh(*mesh_shape), placements, src_data_rank=None)


class Weights:
    def __init__(self, names=LAYOUTS, dtype=torch.float32):
        self.layouts = [LAYOUTS[name] for name in names]
        self.plain = [torch.randn(shape).to(dtype).requires_grad_() for shape, *_ in self.layouts]
        self.spread = [
            torch.nn.Parameter(spread(weight.detach(), mesh_shape, placements))
            for weight, (_, mesh_shape, placements, _) in zip(self.plain, self.layouts, strict=True)
        ]

    def new_gradients(self, scale=1.0):
        for plain, own, (_, mesh_shape, _, placed) in zip(self.plain, self.spread, self.layouts, strict=True):
            plain.grad = torch.randn_like(plain)
            own.grad = spread(plain.grad * scale, mesh_shape, placed)


class LARS(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        for param in self.param_groups[0]["params"]:
            self.state[param]["velocity"] = torch.zeros_like(param)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                trust = param.norm() / (param.grad.norm() + 1e-8)
                velocity = self.state[param]["velocity"].mul_(0.9).add_(param.grad * trust)
                param.sub_(velocity * group["lr"])


@pytest.mark.parametrize("target", ["cpu", "eager"])
@pytest.mark.parametrize("rule", RULES)
@on_two_ranks
def test_every_layout_in_one_group_equals_torch_unsharded(rule, target):
    cls, stock_cls, options = RULES[rule]
    weights = Weights()
    opt = co.compile_step(cls(weights.spread, **options), target, strict=True)
    stock = stock_cls(weights.plain, **options)
    for _ in range(4):
        weights.new_gradients()
        opt.step()
        stock.step()

    assert_ran_on(opt, target)
    assert_close(weights.spread, weights.plain)
    for own, plain in zip(weights.spread, weights.plain, strict=True):
        for key, expected in stock.state[plain].items():
            found = opt.param_groups[0][key] if (rule, key) == ("FusedAdam", "step") else opt.state[own][key]
            assert_close([torch.as_tensor(found).float()], [expected])
            if key not in ("step", "mu_product"):
                assert getattr(found, "placements", None) == getattr(own, "placements", None), key


@pytest.mark.parametrize("target", ["cpu", "eager"])
@pytest.mark.parametrize("names", [*([name] for name in LAYOUTS), list(LAYOUTS)], ids=[*LAYOUTS, "all"])
@on_two_ranks
def test_the_norm_is_global(names, target):
    weights = Weights(names)
    opt = co.compile_step(co.SGD(weights.spread, lr=1.0), target, max_grad_norm=0.01, strict=True)
    stock = torch.optim.SGD(weights.plain, lr=1.0)
    for _ in range(2):
        weights.new_gradients()
        opt.step()
        norm = torch.nn.utils.clip_grad_norm_(weights.plain, 0.01)
        stock.step()
        assert_close([*weights.spread, opt.grad_norm], [*weights.plain, norm])
        assert_same_on_all_ranks([opt.grad_norm])


@pytest.mark.parametrize("unscale_first", [False, True], ids=["folded", "unscaled"])
@pytest.mark.parametrize(
    ("rule", "target", "max_norm", "extra"),
    [
        ("AdamW", "cpu", None, {}),
        ("AdamW", "cpu", 0.5, {}),
        ("AdamW", "eager", None, {}),
        ("AdamW", "cpu", 0.5, {"capturable": True}),
        ("torch_AdamW", "cpu", None, {}),
        ("FusedAdam", "cpu", None, {}),
    ],
    ids=["plain", "clipped", "eager", "capturable", "torch", "fused"],
)
@on_two_ranks
def test_an_overflow_in_one_shard_skips_on_all_ranks(rule, target, max_norm, extra, unscale_first):
    weights = Weights()
    opt = co.compile_step(RULES[rule][0](weights.spread, **ADAM, **extra), target, max_norm, strict=True)
    stock, scaler = torch.optim.AdamW(weights.plain, **ADAM), co.GradScaler(init_scale=1024.0)
    faults = [None, ("uneven", 1, torch.inf), ("empty", 0, torch.nan), ("partial", 1, -torch.inf)]
    for fault in [*faults, ("2d_shards", 1, torch.inf), None]:
        scale = scaler.scale(torch.ones(())).item()
        weights.new_gradients(scale)
        if fault and fault[1] == dist.get_rank():
            weights.spread[list(LAYOUTS).index(fault[0])].grad.to_local()[0, 0] = fault[2]
        if unscale_first:
            scaler.unscale_(opt)
        scaler.minimize(opt)
        if not fault:
            torch.nn.utils.clip_grad_norm_(weights.plain, max_norm or torch.inf)
            stock.step()
        assert scaler.get_scale() == (scale / 2 if fault else scale), fault
        assert_close(weights.spread, weights.plain)
    assert_ran_on(opt, target)


@on_two_ranks
def test_a_scaler_unscales_decoupled_gradients():
    weights = Weights(["uneven", "empty"])
    opt = co.compile_step(co.FusedAdam(weights.spread, use_decoupled_grad=True), strict=True)
    scaler = co.GradScaler(init_scale=1024.0)
    weights.new_gradients(scaler.scale(torch.ones(())).item())
    for weight in weights.spread:
        weight.decoupled_grad, weight.grad = weight.grad, None
    scaler.unscale_(opt)
    assert_equal([w.decoupled_grad for w in weights.spread], [w.grad for w in weights.plain])


@pytest.mark.parametrize("storage", ["master", "fused_remainder"])
@on_two_ranks
def test_masters_do_not_depend_on_the_sharding(storage):
    cls, options = STORAGE[storage]
    weights = Weights(dtype=torch.bfloat16)
    opts = [co.compile_step(cls(w, **ADAM, **options), strict=True) for w in (weights.spread, weights.plain)]
    for _ in range(4):
        weights.new_gradients()
        for opt in opts:
            opt.step()

    assert_ran_on(opts[0])
    assert_equal(weights.spread, weights.plain)
    # gloo cannot gather int16.
    assert_equal(*([tensor.float() for tensor in state_tensors(opt)] for opt in opts))


@pytest.mark.parametrize("storage", ["stochastic", "remainder_fp8", "fused_scaled"])
@on_two_ranks
def test_a_shard_is_stored_like_a_tensor_of_its_own(storage):
    cls, options = STORAGE[storage]
    weights = Weights(["uneven", "empty", "columns", "replicated"], torch.bfloat16)
    parts = [weight.to_local().detach().clone() for weight in weights.spread]
    opts = [co.compile_step(cls(w, **ADAM, **options), strict=True) for w in (weights.spread, parts)]
    for _ in range(4):
        weights.new_gradients()
        for part, weight in zip(parts, weights.spread, strict=True):
            part.grad = weight.grad.to_local().clone()
        for opt in opts:
            opt.step()

    assert_ran_on(opts[0])
    own = [t.to_local() if isinstance(t, DTensor) else t for t in (*weights.spread, *state_tensors(opts[0]))]
    assert_equal(own, [*parts, *state_tensors(opts[1])])
    assert_same_on_all_ranks([weights.spread[-1].to_local()])


@on_two_ranks
def test_autograd_notices_the_update():
    weights = Weights(["uneven"])
    opt = co.compile_step(co.AdamW(weights.spread, **ADAM), strict=True)
    for _ in range(3):  # Later steps are checked natively.
        stale = weights.spread[0].square().sum()
        weights.new_gradients()
        opt.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()


@pytest.mark.parametrize("storage", ["master", "stochastic", "fused_remainder", "int8"])
@on_two_ranks
def test_native_checks_take_shards_and_give_the_bits_of_pythons(storage):
    cls, options = (co.AdamW, {"state_dtype": "int8"}) if storage == "int8" else STORAGE[storage]

    def train(left_out):
        torch.manual_seed(0)
        weights = Weights([name for name, (*_, own, grad) in LAYOUTS.items() if own == grad], torch.bfloat16)
        opt = co.compile_step(cls(weights.spread, **ADAM, **options), strict=True)
        weights.new_gradients()
        opt.step()
        with left_out:
            for _ in range(3):
                weights.new_gradients()
                opt.step()
        return [t.to_local() if isinstance(t, DTensor) else t for t in (*weights.spread, *state_tensors(opt))]

    natively = train(mock.patch.object(Planner, "prepare", side_effect=AssertionError("declined")))
    assert_equal(natively, train(mock.patch.object(NativeScan, "prepare", return_value=None)))


@on_two_ranks
def test_a_gradient_that_becomes_partial_is_summed():
    weights = Weights(["replicated"])
    opt = co.compile_step(co.SGD(weights.spread, lr=1.0), strict=True)
    stock = torch.optim.SGD(weights.plain, lr=1.0)
    for name in ["replicated"] * 3 + ["partial"]:
        weights.layouts = [LAYOUTS[name]]
        weights.new_gradients()
        opt.step()
        stock.step()
    assert_close(weights.spread, weights.plain)


@on_two_ranks
def test_state_that_is_not_sharded_is_refused():
    weights = Weights(["even"])
    opt = co.compile_step(co.AdamW(weights.spread, **ADAM), strict=True)
    weights.new_gradients()
    opt.step()
    state, before = opt.state[weights.spread[0]], whole(weights.spread[0])
    state["exp_avg"] = whole(state["exp_avg"])
    with pytest.raises(RuntimeError, match="only one of state 'exp_avg' and the parameter is a DTensor"):
        opt.step()
    assert_equal(weights.spread, [before])


@pytest.mark.parametrize("how", ["inductor", "torch.compile", "traced"])
@on_two_ranks
def test_other_compilers(how):
    weights = Weights(["uneven", "empty", "partial"])
    opt = co.AdamW(weights.spread, **ADAM)
    co.compile_step(opt, "inductor" if how == "inductor" else "cpu", max_grad_norm=0.5, strict=True)
    step = {
        "inductor": opt.step,
        "torch.compile": torch.compile(opt.step, backend="aot_eager"),
        "traced": torch.compile(mid_graph(opt), backend="aot_eager", fullgraph=True),
    }[how]
    stock = torch.optim.AdamW(weights.plain, **ADAM)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("compiled_optim.targets.inductor.SLOTS", 2)
        for _ in range(3):
            weights.new_gradients()
            step()
            norm = torch.nn.utils.clip_grad_norm_(weights.plain, 0.5)
            stock.step()

    assert_ran_on(opt, "inductor" if how == "inductor" else "cpu")
    assert_close([*weights.spread, opt.grad_norm], [*weights.plain, norm])


@on_two_ranks
def test_per_tensor_norms_are_global():
    # The second pass meets the compiler's cache, which the ranks share although their shapes differ.
    for _ in range(2):
        torch._dynamo.reset()
        weights = Weights(["uneven", "empty"])
        opt = co.compile_step(LARS(weights.spread, lr=0.1), max_grad_norm=0.5, strict=True)
        stock = LARS(weights.plain, lr=0.1)
        for _ in range(3):
            weights.new_gradients()
            opt.step()
            norm = torch.nn.utils.clip_grad_norm_(weights.plain, 0.5)
            stock.step()

        report = co.explain(opt)
        assert report.graphs and report.fallbacks == (), report
        assert type(opt.grad_norm) is torch.Tensor
        assert_close([*weights.spread, opt.grad_norm], [*weights.plain, norm])


@on_two_ranks
def test_a_step_of_its_own_is_clipped_by_the_global_norm():
    class Plain(torch.optim.SGD):
        def step(self):
            super().step()

    weights = Weights()
    opt = co.compile_step(Plain(weights.spread, lr=1.0), "eager", max_grad_norm=0.5)
    weights.new_gradients()
    opt.step()
    norm = torch.nn.utils.clip_grad_norm_(weights.plain, 0.5)
    torch.optim.SGD(weights.plain, lr=1.0).step()
    assert_close([*weights.spread, opt.grad_norm], [*weights.plain, norm])


@on_two_ranks
def test_capture_is_refused():
    weights = Weights(["uneven"])
    weights.new_gradients()
    with pytest.raises(RuntimeError, match="DTensor is a tensor subclass"):
        co.capture(co.AdamW(weights.spread, capturable=True))
    assert_equal(weights.spread, weights.plain)


@pytest.mark.parametrize("kind", [torch.float32, torch.float16], ids=str)
@on_two_ranks
def test_refreshed_masters_follow_each_ranks_part(kind):
    weights = Weights(["uneven", "empty", "replicated"], torch.bfloat16)
    optimizer = co.AdamW(weights.spread, master_weights=kind)
    weights.new_gradients()
    optimizer.step()
    for weight in weights.spread:
        weight.data.fill_(512.0)
    optimizer.refresh_masters()
    for state in optimizer.state_dict()["state"].values():
        assert (whole(state["master_param"]) == 512.0).all()
