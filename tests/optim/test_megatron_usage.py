"""FusedAdam, called the way Megatron-LM's optimizers call Transformer Engine's."""

import copy
import inspect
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


def test_the_constructor_names_what_megatron_looks_for():
    named = inspect.signature(co.FusedAdam).parameters
    wanted = {*PRECISION_AWARE, "exp_avg_dtype", "exp_avg_sq_dtype", "store_param_remainders"}
    assert wanted | {"params", "capturable", "adam_w_mode"} <= named.keys()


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


def test_fp32_decoupled_gradients_update_the_masters_of_bf16_weights():
    rank = Rank(**PRECISION_AWARE)
    start = rank.buffer.clone()
    rank.train(range(4))

    weights, states = torchs_result(start, range(4))
    for shard, found, weight, state in zip(rank.shards, rank.true_state(), weights, states, strict=True):
        assert_close(found, {"master_param": weight, **{key: state[key] for key in MOMENTS}})
        assert_equal(shard, found["master_param"].bfloat16())
        assert shard.decoupled_grad is None


def test_a_weight_and_its_remainder_are_the_two_halves_of_the_master():
    whole, halves = Rank(**FORMATS["fp32"]), Rank(**FORMATS["remainders"])
    for rank in (whole, halves):
        rank.train(range(4))
    for shard, own, other in zip(halves.shards, halves.true_state(), whole.true_state(), strict=True):
        assert own["master_param"].dtype == torch.int16
        joined = (shard.float().view(torch.int32) + own["master_param"]).view(torch.float32)
        assert_equal(joined, other["master_param"])


@pytest.mark.parametrize("name", FORMATS)
def test_initialize_state_with_one_argument_changes_no_result(name):
    eager, lazy = Rank(**FORMATS[name]), Rank(**FORMATS[name])
    for shard in eager.shards:
        assert len(eager.opt.state[shard]) == 0
        eager.opt.initialize_state(shard)
        assert {*MOMENTS, "master_param"} <= eager.opt.state[shard].keys()
    for rank in (eager, lazy):
        rank.train(range(2))
    assert_equal([eager.buffer, eager.true_state()], [lazy.buffer, lazy.true_state()])


def placeholders(rank):
    """What Megatron loads before the real values: uninitialised memory, in the constructor's dtypes."""
    opt = rank.opt
    master = torch.int16 if opt.store_param_remainders else opt.master_weight_dtype
    dtypes = {"exp_avg": opt.exp_avg_dtype, "exp_avg_sq": opt.exp_avg_sq_dtype, "master_param": master}
    return {
        index: {
            key: torch.full_like(shard, torch.nan if dtype.is_floating_point else 77, dtype=dtype)
            for key, dtype in dtypes.items()
        }
        for index, shard in enumerate(rank.shards)
    }


@pytest.mark.parametrize("name", FORMATS)
def test_a_run_resumes_through_the_state_methods(name):
    first, resumed = Rank(**FORMATS[name]), Rank(**FORMATS[name])
    first.train(range(3))
    saved, groups = first.true_state(), copy.deepcopy(first.opt.state_dict()["param_groups"])
    # Its checkpoints cut every entry like the weight.
    assert [{value.shape for value in state.values()} for state in saved] == [{s.shape} for s in first.shards]

    resumed.buffer.copy_(first.buffer)
    if name == "fp8":  # Placeholders in uint8 are refused. Megatron makes none if there is state.
        for shard in resumed.shards:
            resumed.opt.initialize_state(shard)
    state = resumed.opt.state_dict()["state"] or placeholders(resumed)
    resumed.opt.load_state_dict({"state": state, "param_groups": groups})
    for shard, values in zip(resumed.shards, saved, strict=True):
        for key, value in values.items():
            resumed.opt.set_scaled_state(shard, key, value)
    for rank in (first, resumed):
        rank.train(range(3, 6))
    assert_equal([resumed.buffer, resumed.true_state()], [first.buffer, first.true_state()])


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
    rank = Rank(**FORMATS[name])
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
