"""Engines under ZeRO-Offload, and runs of them."""

import math

import torch
import torch.distributed as dist

import compiled_optim as co
from tests.distributed.frameworks.on_cpu import start_deepspeed
from tests.distributed.frameworks.recipes import recipe
from tests.distributed.frameworks.test_deepspeed import BUCKETS
from tests.distributed.training import assert_equal, batch

STAGES = {
    "1": {"stage": 1},
    "2": {"stage": 2},
    "3": {"stage": 3},
    "3 in sub-groups": {"stage": 3, "sub_group_size": 1},
    "3 with parameters": {"stage": 3, "sub_group_size": 100, "offload_param": {"device": "cpu"}},
}
PRECISIONS = {
    "bf16": {"bf16": {"enabled": True}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 2, "hysteresis": 1}},
    "fp32": {},
}
OVERFLOWS_AT = 4


class Layers(torch.nn.ModuleList):
    """Odd sizes, which leave padding. The last layer is idle at times. No gradient depends on a weight."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        super().__init__(torch.nn.Linear(6, size) for size in (37, 5, 3))

    def forward(self, inputs, step):
        layers = list(self)[:-1] if step % 3 == 2 else self
        return sum((layer(inputs) * inputs[:, :1]).float().mean() for layer in layers)


def parts(stage, cls=co.AdamW, precision="bf16", seed=0, config=(), **options):
    """A model, its optimizer with two groups, and a config that clips about half of the steps."""
    start_deepspeed()
    model = Layers(seed)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == dim], "weight_decay": 0.1 * (dim - 1)}
        for dim in (1, 2)
    ]
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.9,
        "zero_optimization": {
            **STAGES[stage],
            **BUCKETS,
            "offload_optimizer": {"device": "cpu", "pin_memory": True},
        },
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 1e-2, "warmup_num_steps": 4}},
        **PRECISIONS[precision],
        **dict(config),
    }
    return model, cls(groups, lr=1e-2, **options), config


def ours(*arguments, **options):
    model, optimizer, config = parts(*arguments, **options)
    return recipe("use_in_deepspeed").build_engine(model, optimizer, config)


def plain(*arguments, **options):
    """The engine with its separate passes."""
    model, optimizer, config = parts(*arguments, **options)
    import deepspeed

    config |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine, steps):
    """Returns the fp32 weights, having checked that the model's are their rounding."""
    from deepspeed import zero
    from deepspeed.utils import safe_get_full_fp32_param

    params = list(engine.parameters())
    for step in steps:
        for part in range(2):
            loss = engine(batch(2 * step + part, dist.get_rank()).to(params[0].dtype), step)
            overflows = engine.fp16_enabled() and (step, part, dist.get_rank()) == (OVERFLOWS_AT, 0, 1)
            engine.backward(loss * (math.inf if overflows else 1 + step % 2))
            engine.step()
    masters = [safe_get_full_fp32_param(param).clone() for param in params]
    with zero.GatheredParameters(params):
        assert_equal(params, [master.to(params[0].dtype) for master in masters])
    return masters


def kinds(engine):
    report = co.explain(engine.optimizer.optimizer)
    assert {bucket.target for bucket in report.buckets} == {"cpu"}
    return " ".join(bucket.kind for bucket in report.buckets)


def distance(weights, others):
    return torch.cat([(own - other).flatten() for own, other in zip(weights, others, strict=True)]).norm()


def check_against_separate_passes(folder, stage, cls=co.AdamW, precision="bf16", **options):
    """Bit for bit, and so is a run that is resumed halfway."""
    separate = plain(stage, cls, precision, **options)
    co.compile_step(separate.optimizer.optimizer)
    expected = train(separate, range(7))
    engine = ours(stage, cls, precision, **options)
    train(engine, range(3))
    engine.save_checkpoint(folder)
    assert_equal(train(engine, range(3, 7)), expected)
    assert "grad_factor" in kinds(engine) and ("16-bit copy" in kinds(engine)) == (precision != "fp32")
    assert engine.skipped_steps == (precision == "fp16")

    resumed = ours(stage, cls, precision, seed=1, **options)
    resumed.load_checkpoint(folder)
    assert_equal(train(resumed, range(3, 7)), expected)
    return expected
