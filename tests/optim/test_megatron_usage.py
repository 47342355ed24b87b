"""FusedAdam, called the way Megatron-LM's optimizers call Transformer Engine's.

These are quick imitations. tests/distributed/frameworks runs Megatron itself.
"""

import copy
import types

import pytest
import torch

import compiled_optim as co

SLICES = [slice(3, 20), slice(20, 21), slice(21, 64)]
MOMENTS = ("exp_avg", "exp_avg_sq")
PRECISION_AWARE = {"master_weights": True, "use_decoupled_grad": True, "master_weight_dtype": torch.float32}
FORMATS = {
    "fp32": PRECISION_AWARE,
    "remainders": {**PRECISION_AWARE, "store_param_remainders": True},
    "fp16": {**PRECISION_AWARE, "master_weight_dtype": torch.float16, "exp_avg_sq_dtype": torch.float16},
    "fp8": {**PRECISION_AWARE, "exp_avg_dtype": torch.uint8, "exp_avg_sq_dtype": torch.uint8},
}


def in_groups(params):
    """A rank may own nothing of a group."""
    parts = ((params[:2], 1.0), ([], 0.5), (params[2:], 0.0))
    return [{"params": own, "wd_mult": wd_mult} for own, wd_mult in parts]


class Rank:
    """An optimizer built on the model's weights, and then pointed at this rank's slices of a flat buffer."""

    def __init__(self, dtype=torch.bfloat16, target="cpu", capturable=False, adam_w_mode=True, **options):
        self.buffer = torch.randn(70, generator=torch.Generator().manual_seed(0)).to(dtype)
        self.grads = torch.zeros(70)
        self.shards = [self.buffer[where] for where in SLICES]
        model = [torch.nn.Parameter(torch.zeros(8, 8, dtype=dtype)) for _ in SLICES]
        common = {"lr": 1e-3, "weight_decay": 0.01, "betas": (0.9, 0.95), "eps": 1e-8}
        opt = co.FusedAdam(
            params=in_groups(model), capturable=capturable, adam_w_mode=adam_w_mode, **common, **options
        )
        self.opt = co.compile_step(opt, target, strict=True)
        pairs = zip(opt.param_groups, in_groups(self.shards), strict=True)
        opt.param_groups = [{**old, **new} for old, new in pairs]
        opt.load_state_dict(opt.state_dict())

    def train(self, steps):
        for step in steps:
            self.grads.copy_(gradient(step))
            for shard, where in zip(self.shards, SLICES, strict=True):
                setattr(shard, "decoupled_grad" if self.opt.use_decoupled_grad else "grad", self.grads[where])
            schedule(self.opt, step)
            self.opt.step()
            self.opt.zero_grad()

    def true_state(self):
        """Megatron asks for every key that it finds in `state`."""
        return [
            {key: self.opt.get_unscaled_state(shard, key).clone() for key in self.opt.state[shard]}
            for shard in self.shards
        ]


def gradient(step):
    return torch.randn(70, generator=torch.Generator().manual_seed(1 + step))


def schedule(opt, step):
    for group in opt.param_groups:
        lr = 2.0 ** -(5 + step)
        if torch.is_tensor(group["lr"]):
            group["lr"].fill_(lr)
        else:
            group["lr"] = lr
        group["weight_decay"] = 0.1 * (1 + step) * group["wd_mult"]


def torchs_result(start, steps, cls=torch.optim.AdamW):
    weights = [start[where].float().clone() for where in SLICES]
    opt = cls(in_groups(weights), betas=(0.9, 0.95))
    for step in steps:
        for weight, where in zip(weights, SLICES, strict=True):
            weight.grad = gradient(step)[where]
        schedule(opt, step)
        opt.step()
    return weights, [opt.state[weight] for weight in weights]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize(("adam_w_mode", "cls"), [(True, torch.optim.AdamW), (False, torch.optim.Adam)])
def test_slices_of_a_flat_buffer_train_like_torch(adam_w_mode, cls, capturable):
    rank = Rank(torch.float32, capturable=capturable, adam_w_mode=adam_w_mode)
    start = rank.buffer.clone()
    rank.train(range(4))

    assert_close(rank.shards, torchs_result(start, range(4), cls)[0])
    assert_equal([rank.buffer[:3], rank.buffer[64:]], [start[:3], start[64:]])
    assert [int(group["step"]) for group in rank.opt.state_dict()["param_groups"]] == [4, 4, 4]
    assert [set(rank.opt.state[shard]) for shard in rank.shards] == [set(MOMENTS)] * 3
    assert {(bucket.target, bucket.staged) for bucket in co.explain(rank.opt).buckets} == {("cpu", False)}


@pytest.mark.parametrize("name", FORMATS)
def test_initialize_state_with_one_argument_changes_no_result(name):
    eager, lazy = (Rank(target="eager", **FORMATS[name]) for _ in range(2))
    for shard in eager.shards:
        assert len(eager.opt.state[shard]) == 0
        eager.opt.initialize_state(shard)
        assert {*MOMENTS, "master_param"} <= eager.opt.state[shard].keys()
    for rank in (eager, lazy):
        rank.train(range(2))
    assert_equal([eager.buffer, eager.true_state()], [lazy.buffer, lazy.true_state()])


def placeholders(rank):
    """What Megatron loads before the real values: uninitialised memory. By default, masters are int16."""
    dtypes = {"exp_avg": rank.opt.exp_avg_dtype, "exp_avg_sq": rank.opt.exp_avg_sq_dtype}
    return {
        index: {
            key: torch.full_like(shard, torch.nan if dtype.is_floating_point else 77, dtype=dtype)
            for key, dtype in {**dtypes, "master_param": torch.int16}.items()
        }
        for index, shard in enumerate(rank.shards)
    }


def resume(first, resumed, through_fp32):
    """`dp_reshardable` loads in place into every key. The other formats keep three keys, all in fp32."""
    resumed.buffer.copy_(first.buffer)
    groups = copy.deepcopy(first.opt.state_dict()["param_groups"])
    resumed.opt.load_state_dict({"state": placeholders(resumed), "param_groups": groups})
    for shard, saved in zip(resumed.shards, first.true_state(), strict=True):
        if through_fp32:
            loaded = {key: saved[key].float() for key in ("master_param", *MOMENTS)}
        else:
            loaded = {key: resumed.opt.get_unscaled_state(shard, key) for key in resumed.opt.state[shard]}
            assert loaded.keys() == saved.keys() >= {"master_param", *MOMENTS}
            for key, value in loaded.items():
                assert value.copy_(saved[key]).shape == shard.shape
        for key, value in loaded.items():
            resumed.opt.set_scaled_state(shard, key, value)


@pytest.mark.parametrize("through_fp32", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_a_run_resumes_through_the_state_methods(name, dtype, through_fp32):
    first, resumed = (Rank(dtype, "eager", **FORMATS[name]) for _ in range(2))
    first.train(range(3))
    resume(first, resumed, through_fp32)
    for rank in (first, resumed):
        rank.train(range(3, 6))
    assert_equal([resumed.buffer, resumed.true_state()], [first.buffer, first.true_state()])


def test_remainders_of_zero_leave_the_weights_alone():
    first, resumed = (Rank(target="eager", **FORMATS["remainders"]) for _ in range(2))
    first.opt.step()
    resume(first, resumed, through_fp32=True)
    assert_equal([resumed.buffer, resumed.true_state()], [first.buffer, first.true_state()])


@pytest.mark.parametrize("through_fp32", [False, True])
def test_remainders_are_refused_where_masters_are_whole(through_fp32):
    first, resumed = (Rank(target="eager", **FORMATS[name]) for name in ("remainders", "fp32"))
    first.train(range(2))
    remainder = first.true_state()[0]["master_param"]
    before = resumed.buffer.clone()
    with pytest.raises(ValueError, match="store_param_remainders=True"):
        value = remainder.float() if through_fp32 else remainder
        resumed.opt.set_scaled_state(resumed.shards[0], "master_param", value)
    assert_equal(resumed.buffer, before)


def test_an_fp32_weight_lists_a_master_that_costs_nothing():
    rank = Rank(torch.float32, **PRECISION_AWARE)
    rank.train(range(1))
    entries = [rank.opt.state[shard]["master_param"] for shard in rank.shards]
    rank.train(range(1, 3))
    for shard, entry in zip(rank.shards, entries, strict=True):
        assert rank.opt.state[shard]["master_param"] is entry and entry.numel() == 0
        assert_equal(rank.opt.get_unscaled_state(shard, "master_param"), shard)
    assert [set(state) for state in rank.opt.state_dict()["state"].values()] == [set(MOMENTS)] * 3


def test_bare_moments_written_into_state_are_used_in_place():
    first, resumed = Rank(torch.float32), Rank(torch.float32)
    first.train(range(3))
    resumed.buffer.copy_(first.buffer)
    for shard, old in zip(resumed.shards, first.shards, strict=True):
        for key in MOMENTS:
            resumed.opt.state[shard][key] = first.opt.state[old][key].clone()
    for group in resumed.opt.param_groups:
        group["step"] = 3
    written = resumed.opt.state[resumed.shards[0]]["exp_avg"]
    for rank in (first, resumed):
        rank.train(range(3, 5))

    assert_equal([resumed.buffer, resumed.true_state()], [first.buffer, first.true_state()])
    assert resumed.opt.state[resumed.shards[0]]["exp_avg"] is written


def test_the_class_step_stays_compiled_behind_a_wrapper():
    rank, calls = Rank(torch.float32), []
    start, base = rank.buffer.clone(), type(rank.opt).step

    def wrapper(opt, *args, **kwargs):
        calls.append(base(opt, *args, **kwargs))

    rank.opt.step = types.MethodType(wrapper, rank.opt)
    rank.train(range(2))
    assert len(calls) == 2
    assert {bucket.target for bucket in co.explain(rank.opt).buckets} == {"cpu"}
    assert_close(rank.shards, torchs_result(start, range(2))[0])


@pytest.mark.parametrize("name", FORMATS)
def test_a_zero_lr_step_makes_state_and_moves_no_weight(name):
    rank = Rank(target="eager", **FORMATS[name])
    start = rank.buffer.clone()
    for group in rank.opt.param_groups:
        group["lr"] = 0.0
    for shard in rank.shards[1:]:  # Its FSDP gives some no gradient.
        shard.decoupled_grad = torch.zeros_like(shard, dtype=torch.float32)
    type(rank.opt).step(rank.opt)

    assert_equal(rank.buffer, start)
    for state in rank.true_state():
        assert "master_param" in state
        assert not any(state[key].any() for key in MOMENTS)
