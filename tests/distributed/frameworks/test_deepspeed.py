"""DeepSpeed's ZeRO, with our classes as the client optimizer, against itself with torch's."""

import pytest
import torch
import torch.distributed as dist

import compiled_optim as co
from tests.distributed.frameworks.on_cpu import start_deepspeed
from tests.distributed.frameworks.recipes import recipe
from tests.distributed.ranks import on_two_ranks
from tests.distributed.training import ADAM, FP8, assert_close, assert_equal, batch, loss, network

BUCKETS = {"reduce_bucket_size": 4096, "allgather_bucket_size": 4096, "stage3_prefetch_bucket_size": 4096}
STAGES = {
    "2": {"stage": 2},
    "3": {"stage": 3},
    # Each parameter is a sub-group, so every group is stepped twice in an iteration.
    "3 in sub-groups": {"stage": 3, "sub_group_size": 1},
}
# Ours, torch's, and their options.
OPTIMIZERS = {
    "stock AdamW": (torch.optim.AdamW, torch.optim.AdamW, {}),
    "AdamW": (co.AdamW, torch.optim.AdamW, {}),
    "FusedAdam": (co.FusedAdam, torch.optim.AdamW, {}),
    "FusedSGD": (co.FusedSGD, torch.optim.SGD, {"momentum": 0.9}),
    "Adagrad": (co.Adagrad, torch.optim.Adagrad, {}),
}


class SumOfLayers(torch.nn.ModuleList):
    """Its gradients do not depend on its weights, where one last bit of fp32 can tip a rounding to bf16."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        super().__init__(torch.nn.Linear(6, 7) for _ in range(2))

    def forward(self, inputs):
        return sum(layer(inputs) for layer in self)


def build(stage, cls, compiled=True, seed=0, bf16=False, **options):
    start_deepspeed()
    import deepspeed

    model = SumOfLayers(seed) if bf16 else network(seed=seed)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == dim], "weight_decay": 0.1 * (dim - 1)}
        for dim in (1, 2)
    ]
    optimizer = cls(groups, **ADAM, **options)
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": bf16},
        "zero_optimization": {**STAGES[stage], **BUCKETS},
    }
    if compiled:
        return recipe("engine.optimizer.optimizer").build_engine(model, optimizer, config)
    config["zero_allow_untested_optimizer"] = True
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine, steps):
    """Returns the fp32 weights."""
    from deepspeed.utils import safe_get_full_fp32_param

    for step in steps:
        if isinstance(engine.module, SumOfLayers):
            inputs = batch(step, dist.get_rank()).bfloat16()
            engine.backward((engine(inputs) * inputs[:, :1]).float().mean())
        else:
            engine.backward(loss(engine, step))
        engine.step()
    return [safe_get_full_fp32_param(param).clone() for param in engine.parameters()]


def trained_and_resumed(folder, *arguments, **options):
    """The weights after six steps, which a run resumed after three must equal."""
    engine = build(*arguments, **options)
    train(engine, range(3))
    engine.save_checkpoint(folder)
    weights = train(engine, range(3, 6))
    report = co.explain(engine.optimizer.optimizer)
    assert {bucket.target for bucket in report.buckets} == {"cpu"} and not report.fallbacks

    resumed = build(*arguments, seed=1, **options)
    resumed.load_checkpoint(folder)
    assert_equal(train(resumed, range(3, 6)), weights)
    return weights


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", OPTIMIZERS)
@on_two_ranks
def test_a_run_equals_torchs_and_resumes(name, stage, tmp_path):
    ours, torchs, options = OPTIMIZERS[name]
    expected = train(build(stage, torchs, compiled=False, **options), range(6))
    assert_close(trained_and_resumed(tmp_path, stage, ours, **options), expected)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("options", [{"bf16": True}, {"capturable": True}], ids=["bf16", "capturable"])
@on_two_ranks
def test_fused_adams_options(options, stage, tmp_path):
    expected = train(build(stage, torch.optim.AdamW, compiled=False, bf16="bf16" in options), range(6))
    assert_close(trained_and_resumed(tmp_path, stage, co.FusedAdam, **options), expected)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("cls", "options"),
    [(co.AdamW, {"state_dtype": FP8}), (co.FusedAdam, {"exp_avg_dtype": FP8, "exp_avg_sq_dtype": FP8})],
    ids=["AdamW", "FusedAdam"],
)
@on_two_ranks
def test_fp8_moments(cls, options, stage, tmp_path):
    start = torch.cat([param.detach().flatten() for param in network().parameters()])
    found, expected = (
        torch.cat([weight.flatten() for weight in weights])
        for weights in (
            trained_and_resumed(tmp_path, stage, cls, **options),
            train(build(stage, torch.optim.AdamW, compiled=False), range(6)),
        )
    )
    assert (found - expected).norm() < 2**-3 * (expected - start).norm()  # The spacing of fp8.


@pytest.mark.parametrize("stage", ["2", "3"])
@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (co.Lamb, {}, "whole weights, but DeepSpeed"),
        (co.AdamW, {"cautious": True}, "whole weights, but DeepSpeed"),
        (co.AdamW, {"max_grad_norm": 1.0}, "all gradients, but DeepSpeed"),
        (co.FusedAdam, {"skip_nonfinite": True}, "all gradients, but DeepSpeed"),
    ],
)
@on_two_ranks
def test_a_partition_is_not_taken_for_the_whole(cls, options, message, stage):
    engine = build(stage, cls, **options)
    before = train(engine, ())
    with pytest.raises(RuntimeError, match=message):
        train(engine, range(1))
    assert_equal(train(engine, ()), before)


@on_two_ranks
def test_ema_weights_is_refused():
    engine = build("2", co.AdamW, ema_decay=0.9)
    with pytest.raises(RuntimeError, match="cannot reach the model: DeepSpeed"):
        engine.optimizer.optimizer.ema_weights().__enter__()
