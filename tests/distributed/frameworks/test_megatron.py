"""megatron-core's distributed optimizer and checkpoints, around FusedAdam."""

import itertools

import pytest
import torch
import torch.distributed as dist

import compiled_optim as co
from tests.distributed.frameworks.on_cpu import start_megatron
from tests.distributed.frameworks.recipes import recipe
from tests.distributed.ranks import on_two_ranks
from tests.distributed.training import assert_equal, assert_ran_on, assert_same_on_all_ranks

FORMATS = ("dp_reshardable", "fully_reshardable", "legacy")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.uint8}
MASTERS = {
    "fp32": {"store_param_remainders": False},
    "remainder": {},
    "fp16": {"main_params_dtype": torch.float16},
}
# How far a run may be from torch's, as a share of the distance that the weights moved. A narrow moment
# costs at most the spacing of its format. An fp16 master is rounded as a weight, about 8 times that distance.
MOMENT_ERROR = {"fp32": 1e-5, "fp16": 2**-10, "bf16": 2**-7, "fp8": 2**-3}
FP16_MASTER_ERROR = 8 * 2**-10


def precision_aware(master, first="fp32", second="fp32"):
    moments = {"exp_avg_dtype": DTYPES[first], "exp_avg_sq_dtype": DTYPES[second]}
    return {"use_precision_aware_optimizer": True, **MASTERS[master], **moments}


class Model(torch.nn.Sequential):
    def __init__(self, dtype, fp32_gain):
        super().__init__(torch.nn.Linear(24, 40), torch.nn.Tanh(), torch.nn.Linear(40, 16))
        self.to(dtype)
        self.gain = torch.nn.Parameter(torch.ones(16, 16) / 16) if fp32_gain else None

    def forward(self, inputs):
        outputs = super().forward(inputs.to(self[0].weight.dtype)).float()
        return outputs if self.gain is None else outputs @ self.gain


class Run:
    def __init__(self, dtype=torch.bfloat16, fp32_gain=False, seed=0, **options):
        start_megatron()
        from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
        from megatron.core.optimizer import OptimizerConfig
        from megatron.core.transformer import TransformerConfig

        torch.manual_seed(seed)
        self.net = Model(dtype, fp32_gain)
        precision = {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16, "params_dtype": dtype}
        self.net.config = TransformerConfig(num_layers=1, num_attention_heads=1, hidden_size=8, **precision)
        sharding = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self.model = DistributedDataParallel(self.net.config, sharding, self.net)
        config = OptimizerConfig(
            lr=1e-2,
            min_lr=0.0,
            clip_grad=1.0,
            loss_scale=8.0 if precision["fp16"] else None,
            use_distributed_optimizer=True,
            **precision,
            **options,
        )
        self.opt = self.build(config)
        (self.inner,) = [part.optimizer for part in self.opt.chained_optimizers]

    def build(self, config):
        return recipe("build_optimizer").build_optimizer(config, [self.model])

    @property
    def shards(self):
        return [shard for group in self.inner.param_groups for shard in group["params"]]

    def train(self, steps):
        for step in steps:
            self.model.zero_grad_buffer()
            self.opt.zero_grad()
            inputs = torch.randn(8, 24, generator=torch.Generator().manual_seed(2 * step + dist.get_rank()))
            self.opt.scale_loss((self.model(inputs) - 1).square().mean()).backward()
            self.model.finish_grad_sync()
            succeeded, *_ = self.opt.step()
            assert succeeded
        return self

    def stand_still(self):
        for group in self.inner.param_groups:
            group["lr"] = 0.0
        return self.train(range(1))

    def master(self, shard):
        master = self.inner.get_unscaled_state(shard, "master_param")
        if master.dtype == torch.int16:
            return (shard.float().view(torch.int32) + master).view(torch.float32)
        return master

    def tensors(self):
        keys = ("exp_avg", "exp_avg_sq", "master_param")
        state = [self.inner.get_unscaled_state(shard, key) for shard in self.shards for key in keys]
        return [*self.net.parameters(), *state]

    def save(self, kind, folder):
        from megatron.core import dist_checkpointing

        (path := folder / kind).mkdir(exist_ok=True)
        if kind == "legacy":
            self.opt.save_parameter_state(path / "shards")
            torch.save([self.net.state_dict(), self.opt.state_dict()], path / str(dist.get_rank()))
        else:
            dist_checkpointing.save(self._sharded(kind, is_loading=False), str(path))
        dist.barrier()

    def load(self, kind, folder, weights_last=False):
        from megatron.core import dist_checkpointing

        path = folder / kind
        if kind == "legacy":
            weights, state = torch.load(path / str(dist.get_rank()))
        else:
            loaded = dist_checkpointing.load(self._sharded(kind, is_loading=True), str(path))
            weights, state = loaded["model"], loaded["optimizer"]
        if not weights_last:
            self.net.load_state_dict(weights)
        self.opt.load_state_dict(state)
        if kind == "legacy":
            self.opt.load_parameter_state(path / "shards")
        if weights_last:
            self.net.load_state_dict(weights)
        return self

    def _sharded(self, kind, is_loading):
        from megatron.core.dist_checkpointing import ShardedTensor

        weights = {
            name: ShardedTensor.from_rank_offsets(name, param, replica_id=(0, 0, dist.get_rank()))
            for name, param in self.net.named_parameters()
        }
        metadata = {"distrib_optim_sharding_type": kind}
        state = self.opt.sharded_state_dict(weights, is_loading=is_loading, metadata=metadata)
        return {"model": weights, "optimizer": state}


def followed_by_torch(run):
    """fp32 copies of the shards, which torch's AdamW steps with the gradients that Megatron gives ours."""
    copies = {shard: shard.detach().float().clone() for shard in run.shards}
    groups = [
        {"params": [copies[shard] for shard in group["params"]]}
        | {key: group[key] for key in ("lr", "betas", "eps", "weight_decay")}
        for group in run.inner.param_groups
    ]
    reference = torch.optim.AdamW(groups, foreach=False)

    def follow(optimizer, *_):
        for shard, copy in copies.items():
            copy.grad = (shard.decoupled_grad if optimizer.use_decoupled_grad else shard.grad).float()
        reference.step()

    run.inner.register_step_pre_hook(follow)
    return list(copies.values())


def check_training_and_resuming(folder, tolerance, **options):
    unbroken = Run(**options)
    expected = followed_by_torch(unbroken)
    start = torch.cat(expected)
    unbroken.train(range(3))
    for kind in FORMATS:
        unbroken.save(kind, folder)
    unbroken.train(range(3, 6))

    assert_ran_on(unbroken.inner)
    assert_same_on_all_ranks(unbroken.net.parameters())
    masters, expected = torch.cat([unbroken.master(shard) for shard in unbroken.shards]), torch.cat(expected)
    error = (masters - expected).norm() / (expected - start).norm()
    assert error < tolerance, error
    for kind in FORMATS:
        resumed = Run(seed=1, **options).load(kind, folder).train(range(3, 6))
        assert_equal(resumed.tensors(), unbroken.tensors())
    print(f"rank {dist.get_rank()}: {error:.1e} from torch")


def tolerance_of(master, *moments):
    return sum(MOMENT_ERROR[name] for name in moments) / 2 + (FP16_MASTER_ERROR if master == "fp16" else 0)


@pytest.mark.parametrize(("master", "first", "second"), list(itertools.product(MASTERS, DTYPES, DTYPES)))
@on_two_ranks
def test_precision_aware(master, first, second, tmp_path):
    options = precision_aware(master, first, second)
    check_training_and_resuming(tmp_path, tolerance_of(master, first, second), **options)


@pytest.mark.parametrize(("master", "moments"), list(itertools.product(MASTERS, DTYPES)))
@on_two_ranks
def test_a_model_with_one_fp32_parameter(master, moments, tmp_path):
    options = precision_aware(master, moments, moments)
    check_training_and_resuming(tmp_path, tolerance_of(master, moments, moments), fp32_gain=True, **options)


@pytest.mark.parametrize("aware", [False, True])
@pytest.mark.parametrize("weights", ["fp32", "bf16", "fp16"])
@on_two_ranks
def test_megatrons_defaults(weights, aware, tmp_path):
    options = {"dtype": DTYPES[weights], "use_precision_aware_optimizer": aware}
    check_training_and_resuming(tmp_path, MOMENT_ERROR["fp32"], **options)


@pytest.mark.parametrize("kind", FORMATS)
@on_two_ranks
def test_remainders_of_zero_are_not_taken_for_weights(kind, tmp_path):
    """A warm-up starts at a learning rate of zero."""
    saved = Run(**precision_aware("remainder")).stand_still()
    saved.save(kind, tmp_path)
    assert_equal(Run(seed=1, **precision_aware("remainder")).load(kind, tmp_path).tensors(), saved.tensors())


@pytest.mark.parametrize("kind", FORMATS[1:])
@on_two_ranks
def test_an_fp32_master_resumes_as_a_remainder(kind, tmp_path):
    saved = Run(**precision_aware("fp32")).train(range(3))
    saved.save(kind, tmp_path)
    resumed = Run(seed=1, **precision_aware("remainder")).load(kind, tmp_path)
    assert_equal(resumed.net.parameters(), saved.net.parameters())
    assert_equal(map(resumed.master, resumed.shards), map(saved.master, saved.shards))


@on_two_ranks
def test_a_remainder_is_refused_as_an_fp32_master(tmp_path):
    saved = Run(**precision_aware("remainder")).train(range(3))
    saved.save("fully_reshardable", tmp_path)
    resumed = Run(seed=1, **precision_aware("fp32"))
    with pytest.raises(ValueError, match="store_param_remainders=True"):
        resumed.load("fully_reshardable", tmp_path)
    assert_equal(resumed.net.parameters(), saved.net.parameters())


@pytest.mark.parametrize("master", MASTERS)
@on_two_ranks
def test_weights_loaded_without_the_optimizer_are_kept(master):
    """Megatron's `reload_model_params` leaves a precision-aware optimizer's masters as they were."""
    run, other = Run(**precision_aware(master)).train(range(2)), Run(seed=1, **precision_aware(master))
    run.net.load_state_dict(other.net.state_dict())
    run.opt.reload_model_params()
    assert_equal(run.stand_still().net.parameters(), other.net.parameters())


@pytest.mark.parametrize("guard", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}], ids=str)
@on_two_ranks
def test_a_shards_norm_is_not_taken_for_the_whole(guard):
    run = Run()
    co.compile_step(run.inner, **guard)
    before = [shard.clone() for shard in run.shards]
    with pytest.raises(RuntimeError, match="all gradients, but Megatron's DistributedOptimizer"):
        run.train(range(1))
    assert_equal(run.shards, before)


@on_two_ranks
def test_a_shard_is_not_taken_for_a_weight():
    run = Run()
    run.opt.chained_optimizers[0].optimizer = co.Lamb(run.shards)
    with pytest.raises(RuntimeError, match="whole weights, but Megatron's DistributedOptimizer"):
        run.train(range(1))


@pytest.mark.parametrize("master", MASTERS)
@on_two_ranks
def test_the_weights_may_be_loaded_last(master, tmp_path):
    """The legacy format widens remainders, which are then told from masters by the weights."""
    unbroken = Run(**precision_aware(master)).train(range(3))
    unbroken.save("legacy", tmp_path)
    resumed = Run(seed=1, **precision_aware(master)).load("legacy", tmp_path, weights_last=True)
    assert_equal(resumed.train(range(3, 6)).tensors(), unbroken.train(range(3, 6)).tensors())
