"""`use_in_deepspeed` under ZeRO-Offload, against the engine's separate passes and against CPUAdam."""

import json
import os
import subprocess
import sys
import warnings

import pytest
import torch

import compiled_optim as co
from compiled_optim.targets.cpu import threads
from tests.distributed.frameworks.install import frameworks_folder
from tests.distributed.frameworks.zero_offload import (
    PRECISIONS,
    STAGES,
    check_against_separate_passes,
    distance,
    kinds,
    ours,
    plain,
    train,
)
from tests.distributed.ranks import on_two_ranks
from tests.distributed.training import FP8, assert_close, assert_equal
from tests.support.documented import ROOT


def run_with_deepspeed(*arguments):
    environment = {**os.environ, "PYTHONPATH": str(frameworks_folder()), "DS_ACCELERATOR": "cpu"}
    subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, check=True)


@pytest.fixture(scope="module", autouse=True)
def built_cpu_adam():
    """Its build can take longer than a rank is given for a test."""
    run_with_deepspeed("-c", "from deepspeed.ops.op_builder import CPUAdamBuilder; CPUAdamBuilder().load()")


def cpu_adam(groups, **options):
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return DeepSpeedCPUAdam(groups, **options)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("stage", STAGES)
@on_two_ranks
def test_a_run_equals_cpu_adams(stage, precision, tmp_path):
    weights = check_against_separate_passes(tmp_path, stage, precision=precision)
    assert_close(weights, train(plain(stage, cpu_adam, precision), range(7)))


@pytest.mark.parametrize("stage", ["2", "3 in sub-groups"])
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (co.AdamW, {"state_dtype": "int8"}),
        (co.AdamW, {"state_dtype": FP8}),
        (co.AdamW, {"config": {"gradient_clipping": 0.0}}),
        (co.Lion, {"state_dtype": "bfloat16"}),
        (co.FusedAdam, {}),
        (co.SGD, {"momentum": 0.9}),
        (co.Adagrad, {}),
        (torch.optim.AdamW, {}),
        (co.AdamW, {"cautious_weight_decay": True, "ema_decay": 0.9}),
    ],
    ids=["int8", "fp8", "unclipped", "Lion", "FusedAdam", "SGD", "Adagrad", "stock AdamW", "watched"],
)
@on_two_ranks
def test_other_optimizers_and_formats(cls, options, stage, tmp_path):
    check_against_separate_passes(tmp_path, stage, cls, **options)


@pytest.mark.parametrize("stage", ["2", "3 in sub-groups"])
@pytest.mark.parametrize(
    ("cls", "options", "adamw_mode"),
    [
        (co.AdamW, {}, True),
        (co.Adam, {}, False),
        (co.FusedAdam, {}, True),
        (co.AdamW, {"state_dtype": "int8"}, True),
    ],
    ids=["AdamW", "Adam", "FusedAdam", "int8"],
)
@on_two_ranks
def test_cpu_adams_checkpoints_load(cls, options, adamw_mode, stage, tmp_path):
    theirs = plain(stage, cpu_adam, adamw_mode=adamw_mode, betas=(0.8, 0.9))
    saved = train(theirs, range(3))
    theirs.save_checkpoint(tmp_path)
    (engine := ours(stage, cls, seed=1, **options)).load_checkpoint(tmp_path)
    weights, expected = train(engine, range(3, 7)), train(theirs, range(3, 7))
    assert "16-bit copy" in kinds(engine)
    if options:
        assert "int8" in kinds(engine)
        assert distance(weights, expected) < 2**-3 * distance(saved, expected)  # The spacing of int8 state.
    else:
        assert_close(weights, expected)


@pytest.mark.parametrize("stage", ["2", "3"])
@on_two_ranks
def test_a_hook_that_comes_later_sees_true_gradients(stage):
    def clamp(optimizer, *_):
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            param.grad.clamp_(-0.02, 0.02)

    engines, weights = (ours(stage, precision="fp16"), plain(stage, torch.optim.AdamW, "fp16")), []
    for engine in engines:
        train(engine, range(2))
        engine.optimizer.optimizer.register_step_pre_hook(clamp)
        with warnings.catch_warnings(record=True):
            warnings.simplefilter("always")
            weights.append(train(engine, range(2, 4)))
    assert_close(*weights)
    assert "a hook" in co.explain(engines[0].optimizer.optimizer).fallbacks[0]


@pytest.mark.parametrize("stage", ["2", "3"])
@on_two_ranks
def test_a_second_call_sets_threads_for_the_step_alone(stage):
    threads._IMPORTED_BY = os.getpid()  # The ranks were forked, but before any thread had started.
    engine, seen = co.use_in_deepspeed(ours(stage), threads=3), []
    reset = engine.optimizer._update_scale
    engine.optimizer._update_scale = lambda overflow: (seen.append(torch.get_num_threads()), reset(overflow))
    assert_equal(train(co.use_in_deepspeed(engine), range(2)), train(ours(stage), range(2)))
    assert co.explain(engine.optimizer.optimizer).threads == 3 and "16-bit copy" in kinds(engine)
    assert seen == [3, 3] and torch.get_num_threads() == 1


@pytest.mark.parametrize("stage", ["2", "3"])
@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (co.Prodigy, {}, "DeepSpeed"),
        (co.Lamb, {}, "whole weights, but DeepSpeed"),
        (co.AdamW, {"max_grad_norm": 1.0}, "all gradients, but DeepSpeed"),
    ],
)
@on_two_ranks
def test_a_partition_is_not_taken_for_the_whole(cls, options, message, stage):
    engine = ours(stage, cls, **options)
    before = train(engine, ())
    with pytest.raises(RuntimeError, match=message):
        train(engine, range(1))
    assert_equal(train(engine, ()), before)


@on_two_ranks
def test_an_engine_that_steps_cpu_adam_is_refused():
    with pytest.raises(TypeError, match="steps DeepSpeedCPUAdam"):
        co.use_in_deepspeed(plain("2", cpu_adam))


BENCH_AND_COUNT = """
import gc, sys
from bench.offload.cli import main
assert main(sys.argv[1:]) == 0
left = [type(each) for each in gc.get_objects() if type(each).__name__.startswith("DeepSpeedZeroOptimizer")]
assert not left, left
"""


def test_the_benchmark_runs_and_frees_its_engines(tmp_path):
    rows = ["zero2", "zero3", "zero3-weights"]
    run_with_deepspeed(
        "-c", BENCH_AND_COUNT, "--params=lora", "--rounds=2", "--out", tmp_path, "--only", *rows
    )
    assert list(json.loads((tmp_path / "offload-cpu.json").read_text())["results"]) == rows


@on_two_ranks
def test_cpu_adams_checkpoint_without_bias_correction_needs_that_option(tmp_path):
    train(theirs := plain("2", cpu_adam, bias_correction=False), range(3))
    theirs.save_checkpoint(tmp_path)
    with pytest.raises(ValueError, match="bias_correction=False"):
        ours("2").load_checkpoint(tmp_path)
    (engine := ours("2", co.FusedAdam, seed=1)).load_checkpoint(tmp_path)
    assert_close(train(engine, range(3, 7)), train(theirs, range(3, 7)))
