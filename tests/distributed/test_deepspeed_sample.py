"""`use_in_deepspeed` in the real engine. `make test-large-scale` has more cases, and builds CPUAdam."""

import contextlib
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import compiled_optim as co
from tests.distributed.frameworks.install import deepspeed_folder
from tests.distributed.frameworks.on_cpu import start_deepspeed
from tests.distributed.frameworks.test_deepspeed import BUCKETS
from tests.distributed.frameworks.zero_offload import (
    check_against_separate_passes,
    kinds,
    ours,
    parts,
    plain,
    train,
)
from tests.distributed.ranks import on_two_ranks, ranks_with
from tests.distributed.training import assert_close, assert_equal
from tests.support.slow import slow, slowly


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    yield from ranks_with(deepspeed_folder(), tmp_path_factory)


@pytest.mark.parametrize(("stage", "precision"), [("2", "bf16"), ("3 in sub-groups", "fp16")])
@on_two_ranks
def test_a_run_equals_torchs_in_the_plain_engine(stage, precision, tmp_path):
    weights = check_against_separate_passes(tmp_path, stage, precision=precision)
    assert_close(weights, train(plain(stage, torch.optim.AdamW, precision), range(7)))


@pytest.mark.parametrize("stage", ["2", "3"])
@on_two_ranks
def test_the_engine_makes_no_pass_of_its_own(stage):
    engine = ours(stage)
    train(engine, range(1))
    step, profiles = engine.optimizer.step, []

    def profiled():
        with torch.profiler.profile(record_shapes=True) as profile:
            step()
        profiles.append(profile)

    engine.optimizer.step = profiled
    train(engine, range(1, 2))
    masters = getattr(engine.optimizer, "single_partition_of_fp32_groups", None)
    size = max(master.numel() for master in masters or engine.optimizer.fp32_partitioned_groups_flat)
    # In torch 2.7, only these raw events have dtypes.
    events = [e for e in profiles[0].profiler.kineto_results.events() if [size] in e.shapes()[:1]]
    passes = [(e.name(), *e.dtypes()[:2]) for e in events if e.name() in ("aten::mul_", "aten::copy_")]
    assert set(passes) == {("aten::copy_", "c10::BFloat16", "c10::BFloat16")}  # The upload.


@contextlib.contextmanager
def another_release(stage):
    from deepspeed.runtime.zero import stage3, stage_1_and_2
    from deepspeed.utils import instrument_w_nvtx

    cls = stage3.DeepSpeedZeroOptimizer_Stage3 if stage == "3" else stage_1_and_2.DeepSpeedZeroOptimizer
    step = cls.step
    with mock.patch.object(cls, "step", instrument_w_nvtx(lambda self: step(self))):
        yield


@pytest.mark.parametrize("stage", ["2", "3"])
@on_two_ranks
def test_code_that_is_not_known_keeps_its_passes(stage):
    expected = train(plain(stage, torch.optim.AdamW), range(4))
    with another_release(stage):
        with pytest.warns(co.FallbackWarning, match=r"step in \w+ of DeepSpeed [\d.]+ is not the code"):
            engine = ours(stage)
        assert_close(train(engine, range(4)), expected)
    assert "grad_factor" not in kinds(engine)
    assert "its multiply and its cast" in str(co.explain(engine.optimizer.optimizer))


@on_two_ranks
def test_accelerate_keeps_our_optimizer_or_raises():
    start_deepspeed()
    import accelerate

    def prepared(**settings):
        model, optimizer, config = parts("2", co.Lion, config=settings, state_dtype="int8")
        plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config)
        return accelerator_with(plugin).prepare(model, optimizer)[0]

    with pytest.raises(RuntimeError, match=r'replace this Lion .* "zero_force_ds_cpu_optimizer": false'):
        prepared()
    engine = co.use_in_deepspeed(prepared(zero_force_ds_cpu_optimizer=False))
    assert_equal(train(engine, range(3)), train(ours("2", co.Lion, state_dtype="int8"), range(3)))
    assert "int8" in kinds(engine) and "16-bit copy" in kinds(engine)


def accelerator_with(plugin):
    import accelerate

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    return accelerate.Accelerator(deepspeed_plugin=plugin)


class Regression(torch.nn.Linear):
    def forward(self, inputs):
        return {"loss": (super().forward(inputs) - 1).square().mean()}


@contextlib.contextmanager
def trainers(folder):
    """Makes Trainers under ZeRO-Offload. They leave settings in the environment and in Accelerate's state."""
    start_deepspeed()
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    def make(stage=2, given=None, **settings):
        AcceleratorState._reset_state(reset_partial_state=True)
        config = {
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_clipping": "auto",
            "zero_optimization": {"stage": stage, "offload_optimizer": {"device": "cpu"}, **BUCKETS},
            **settings,
        }
        arguments = TrainingArguments(
            folder,
            max_steps=4,
            save_steps=2,
            learning_rate=0.05,
            weight_decay=0.1,
            optim="adamw_torch",
            deepspeed=config,
            report_to="none",
            disable_tqdm=True,
        )
        torch.manual_seed(0)
        model, data = Regression(6, 4), [{"inputs": row} for row in torch.randn(64, 6)]
        optimizer = given and given(model.parameters())
        return Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None))

    with mock.patch.dict(os.environ):
        try:
            yield make
        finally:
            unset_hf_deepspeed_config()
            AcceleratorState._reset_state(reset_partial_state=True)


def trained(trainer, checkpoint=None):
    from deepspeed.utils import safe_get_full_fp32_param

    trainer.train(checkpoint)
    return [safe_get_full_fp32_param(param).clone() for param in trainer.model.parameters()]


@pytest.mark.parametrize("stage", [2, slowly(3)])
@on_two_ranks
def test_a_trainer_takes_the_single_pass_and_resumes(stage, tmp_path):
    with trainers(tmp_path) as make:
        expected = trained(make(stage, zero_force_ds_cpu_optimizer=False))
        trainer = co.use_in_trainer(make(stage))
        weights = trained(trainer)
        assert_close(weights, expected)
        assert "grad_factor" in kinds(trainer.model_wrapped)
        assert co.explain(trainer.optimizer) == co.explain(trainer.model_wrapped.optimizer.optimizer)
        assert co.compile_step(trainer.optimizer) is trainer.optimizer
        assert_equal(trained(co.use_in_trainer(make(stage)), str(tmp_path / "checkpoint-2")), weights)


@on_two_ranks
def test_a_trainer_never_drops_our_optimizer_silently(tmp_path):
    with trainers(tmp_path) as make:
        with pytest.raises(ValueError, match='the "optimizer" of its config'):
            co.use_in_trainer(make(optimizer={"type": "AdamW", "params": {}}))
        with pytest.raises(RuntimeError, match="replace this AdamW"):
            co.use_in_trainer(make(zero_force_ds_cpu_optimizer=True)).train()
        trainer = make(given=co.Lion, zero_force_ds_cpu_optimizer=False)
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"drop this Lion .*use_in_trainer"):
                trainer.train()


@slow
def test_the_trainer_is_guarded_though_it_is_imported_after_the_optimizer_is_made():
    program = (
        "import torch, compiled_optim as co; co.Lion([torch.zeros(1)])\n"
        "from transformers import trainer; print(trainer.deepspeed_init.func.__module__)"
    )
    path = os.pathsep.join([str(deepspeed_folder()), os.environ.get("PYTHONPATH", "")])
    printed = subprocess.check_output([sys.executable, "-c", program], env={**os.environ, "PYTHONPATH": path})
    assert printed.split()[-1] == b"compiled_optim.frontends.deepspeed.swap"
