"""Graph mode under Trainer, Accelerate, Fabric and Lightning."""

import os
import re
import subprocess
import sys
import warnings
from unittest import mock

import accelerate
import lightning
import pytest
import torch
import transformers
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.plugins.environments import LightningEnvironment
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, DistributedSampler

import compiled_optim as co
from tests.distributed.conftest import ranks  # noqa: F401
from tests.distributed.graph_mode import counting
from tests.distributed.ranks import on_two_ranks
from tests.distributed.training import assert_same_on_all_ranks
from tests.frameworks.runs import Choice, Network, assert_same_training, batches, dataset, one_cycle
from tests.frameworks.trainer_runs import (
    as_under_torchrun,
    assert_equals_stock,
    outcome,
    texts,
    trainer_of,
    with_fsdp_on_cpus,
)
from tests.support.documented import ROOT
from tests.support.slow import slow, slowly


@slow
def test_a_trainer_is_one_graph_and_equals_the_stock_one(tmp_path):
    trainer, _ = assert_equals_stock(tmp_path)
    report = co.explain(trainer.optimizer)
    assert report.graphs and {bucket.target for bucket in report.buckets} == {"cpu"}


@slow
@pytest.mark.parametrize(("settings", "tolerance"), [({"name": "lora"}, 1e-5), ({"bf16": True}, 2e-3)])
def test_a_trainer_with_lora_or_bf16(settings, tolerance, tmp_path):
    assert_equals_stock(tmp_path, tolerance=tolerance, **settings)


def per_batch_mean(trainer):
    trainer.model_accepts_loss_kwargs = False
    return trainer


def with_scaler(trainer):
    """Its first update overflows."""
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-100)
    trainer.accelerator.native_amp = True
    trainer.accelerator.state._mixed_precision = "fp16"
    return trainer


class Halving(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        for param in model.parameters():
            param.grad.mul_(0.5)


class Doubling(transformers.Trainer):
    def training_step(self, model, *args, **kwargs):
        loss = super().training_step(model, *args, **kwargs)
        model.lm_head.weight.grad.mul_(2)
        return loss


TRAINERS = {
    "no clipping": {"max_grad_norm": 0},
    "a mean per batch": {"prepare": per_batch_mean},
    "label smoothing": {"label_smoothing_factor": 0.1},
    "a scaler": {"prepare": with_scaler},
    "a callback that changes gradients": {"options": {"callbacks": [Halving()]}},
    "a subclass that changes gradients": {"cls": Doubling},
}


@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.parametrize("target", ["eager", slowly("auto")])
def test_a_trainers_other_settings(name, target, tmp_path):
    _, found = assert_equals_stock(tmp_path, target, **TRAINERS[name])
    assert (name == "a scaler") != torch.tensor(found["logs"][0]["grad_norm"]).isfinite()


def test_a_trainer_resumes_bit_equal_and_trains_again(tmp_path):
    first, second = (co.use_in_trainer(trainer_of(tmp_path), graph_mode=True, target="eager") for _ in "12")
    expected = outcome(first)
    torch.testing.assert_close(outcome(second, str(tmp_path / "checkpoint-3")), expected, rtol=0, atol=0)
    stock = trainer_of(tmp_path)
    outcome(stock)
    torch.testing.assert_close(outcome(first), outcome(stock), rtol=1e-4, atol=1e-5)


def test_what_a_trainer_in_graph_mode_refuses(tmp_path):
    class Apart(transformers.Trainer):
        def training_step(self, *args, **kwargs):
            raise NotImplementedError

    for options, settings, cause in [
        ({"graph_mode": "false"}, {}, "graph_mode must be"),
        ({"graph_mode": False, "strict": True}, {}, "Only graph_mode=True takes strict"),
        ({"target": "npu"}, {}, "Unknown target"),
        ({}, {"torch_compile": True}, "torch_compile=True"),
        ({}, {"cls": Apart}, "Apart, whose training_step"),
    ]:
        cls = type(trainer := trainer_of(tmp_path, **settings))
        with pytest.raises(ValueError, match=cause):
            co.use_in_trainer(trainer, **{"graph_mode": True, **options})
        assert type(trainer) is cls and "get_optimizer_cls_and_kwargs" not in vars(trainer)


@slow
@pytest.mark.filterwarnings("ignore::compiled_optim.FallbackWarning")
def test_trls_sft_trainer(tmp_path):
    import datasets
    import pyarrow
    import tokenizers
    import trl

    def sft(model, arguments, **_):
        words = tokenizers.models.WordLevel({str(number): number for number in range(19)}, "0")
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(words), eos_token="0"
        )
        rows = [{"input_ids": text["input_ids"][text["attention_mask"] > 0].tolist()} for text in texts(10)]
        data = datasets.Dataset(pyarrow.Table.from_pylist(rows), fingerprint="texts")
        return trl.SFTTrainer(model, arguments, None, data, data, tokenizer)

    trainer, _ = assert_equals_stock(tmp_path, strict=False, cls=sft)
    assert {bucket.target for bucket in co.explain(trainer.optimizer).buckets} == {"cpu"}


@pytest.mark.parametrize("name", ["llama", slowly("lora")])
@on_two_ranks
def test_a_trainer_on_two_ranks_resumes_and_communicates_once_per_update(name, tmp_path):
    with as_under_torchrun():
        with counting("all_reduce") as sent:
            _, expected = assert_equals_stock(tmp_path, "eager", name=name)
        assert len(sent) == 4
        again = co.use_in_trainer(trainer_of(tmp_path / "ours", name), graph_mode=True, target="eager")
        found = outcome(again, str(tmp_path / "ours" / "checkpoint-3"))
    torch.testing.assert_close(found["weights"], expected["weights"], rtol=0, atol=0)
    assert_same_on_all_ranks(list(found["weights"].values()))


@pytest.mark.parametrize(
    ("target", "settings"),
    [("eager", {}), slowly("eager", {"name": "lora"}), slowly("eager", {"bf16": True}), slowly("auto", {})],
)
@on_two_ranks
def test_a_trainer_with_fsdp2_equals_the_stock_one_and_resumes(target, settings, tmp_path):
    """With sharded checkpoints, since on CPUs the stock Trainer fails to save a whole one."""
    settings = {
        "fsdp": True,
        "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"},
        **settings,
    }
    with with_fsdp_on_cpus():
        trainer, expected = assert_equals_stock(tmp_path, target, **settings)
        again = co.use_in_trainer(trainer_of(tmp_path / "ours", **settings), graph_mode=True, target=target)
        found = outcome(again, str(tmp_path / "ours" / "checkpoint-3"))
    assert all(isinstance(param, DTensor) for param in trainer.model.parameters())
    torch.testing.assert_close(found["weights"], expected["weights"], rtol=0, atol=0)


def test_the_example_under_torchrun(tmp_path):
    """Its losses and norms are those of the stock Trainer on the same two ranks."""

    def logs(*arguments):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
        command = [*torchrun, "--local-addr=127.0.0.1", ROOT / "examples" / "trainer_graph_mode.py"]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONWARNINGS": "always::UserWarning"}
        run = [*command, "--steps=4", "--logging-steps=1", "--output", tmp_path, *arguments]
        done = subprocess.run(run, capture_output=True, text=True, env=environment, timeout=600, check=False)
        assert done.returncode == 0 and "FallbackWarning" not in done.stderr, done.stderr[-3000:]
        return done.stdout, list(map(float, re.findall(r"'(?:loss|grad_norm)': '?([\d.]+)", done.stdout)))

    (report, found), (_, expected) = logs(), logs("--stock")
    assert len(found) == 8 and found == pytest.approx(expected, rel=2e-3) and "cpu" in report


def eagerly(choice, accumulate=1, scaler=None, dtype=None):
    """torch's own loop over `batches()`, with a schedule."""
    optimizer, scaler = (
        choice.reference((model := Network()).parameters()),
        scaler or torch.amp.GradScaler(enabled=False),
    )
    schedule = one_cycle(optimizer)
    for count, batch in enumerate(batches(), 1):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = model(*(each.to(dtype) for each in batch))["loss"]  # Fabric casts the labels too.
        scaler.scale(loss / accumulate).backward()
        if count % accumulate == 0:
            scaler.step(optimizer)
            scale = scaler.get_scale()
            scaler.update()
            optimizer.zero_grad()
            if scaler.get_scale() >= scale:
                schedule.step()
    return optimizer


@pytest.mark.parametrize("accumulate", [1, 2])
def test_accelerate_decides_when_to_update(accumulate):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulate)
    optimizer = Choice()((model := Network()).parameters())
    model, wrapper, schedule, loader = accelerator.prepare(model, optimizer, one_cycle(optimizer), batches())
    train = co.compile_train_step(model, wrapper, scheduler=schedule)
    for batch in loader:
        with accelerator.accumulate(model):
            train(*batch)
    assert_same_training(optimizer, eagerly(Choice(), accumulate))
    if accumulate > 1:
        with pytest.raises(ValueError, match="Accelerate already accumulates"):
            co.compile_train_step(model, wrapper, accumulate=2)


def test_fabric_with_bf16(monkeypatch):
    # Inductor would skip some of eager's roundings, which would hide whether autocast was followed.
    backend = "compiled_optim.frontends.dynamo.compiled_graph.inductor_backend"
    monkeypatch.setattr(backend, lambda _: lambda graph, _: graph.forward)
    fabric = lightning.Fabric(accelerator="cpu", precision="bf16-mixed")
    model, wrapper = fabric.setup(model := Network(), optimizer := Choice("SGD")(model.parameters()))
    train = co.compile_train_step(model, wrapper, scheduler=one_cycle(wrapper))
    for batch in batches():
        train(*batch)
    found, expected = (
        each.param_groups[0]["params"] for each in (optimizer, eagerly(Choice("SGD"), dtype=torch.bfloat16))
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    with pytest.raises(RuntimeError, match=r"fabric\.backward"):  # Its own check is back.
        model(*batch)["loss"].backward()


def test_a_frameworks_scaler_is_used_if_it_is_ours_and_refused_if_not():
    for scaler in (torch.amp.GradScaler("cpu"), co.GradScaler(init_scale=8.0, growth_interval=1)):
        fabric = lightning.Fabric(accelerator="cpu", plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
        model, wrapper = fabric.setup(
            model := Network(), co.compile_step(co.SGD(model.parameters()), "eager")
        )
        if isinstance(scaler, co.GradScaler):
            co.compile_train_step(model, wrapper)(*next(iter(batches())))
        else:
            with pytest.raises(TypeError, match=r"Give the framework a compiled_optim\.GradScaler"):
                co.compile_train_step(model, wrapper)
    assert scaler.get_scale() == 16


class Manual(lightning.LightningModule):
    def __init__(self, strict=True):
        super().__init__()
        self.model, self.automatic_optimization, self.strict = Network(), False, strict

    def configure_optimizers(self):
        optimizer = co.compile_step(Choice().uncompiled(self.parameters()), strict=self.strict)
        return [optimizer], [one_cycle(optimizer)]

    def on_train_start(self):
        options = {"accumulate": 2, "scheduler": self.lr_schedulers()}
        self.step = co.compile_train_step(self.model, self.optimizers(), **options)

    def training_step(self, batch):
        self.step(*batch)


def fitted(module, loader, **options):
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True, **options)
    trainer.fit(module, loader)
    assert trainer.global_step == 3
    return trainer.optimizers[0]


def test_lightning_counts_the_updates():
    assert_same_training(fitted(Manual(), batches()), eagerly(Choice(), 2))


class OfTorchrun(LightningEnvironment):
    creates_processes_externally = True


@pytest.mark.parametrize("has_hook", [False, True])
@on_two_ranks
def test_lightning_with_ddp(has_hook):
    """With a communication hook, DDP's own reducer averages."""
    loader = DataLoader(dataset(), 2, sampler=DistributedSampler(dataset(), shuffle=False))
    module = Manual(strict=not has_hook)
    with as_under_torchrun(), mock.patch("atexit.register"), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", co.FallbackWarning)
        if has_hook:  # Lightning itself registers one only on a GPU.
            module.on_fit_start = lambda: module.trainer.strategy.model.register_comm_hook(
                None, allreduce_hook
            )
        optimizer = fitted(module, loader, plugins=[OfTorchrun()], devices=2, strategy="ddp")
    assert any("communication hook" in str(each.message) for each in said) == has_hook
    found, expected = (each.param_groups[0]["params"] for each in (optimizer, eagerly(Choice(), 2)))
    torch.testing.assert_close(found, expected)


def test_lightnings_hook_before_the_step_sees_the_gradients():
    class Watching(Manual):
        def on_before_optimizer_step(self, optimizer):
            seen.append(all(param.grad is not None for param in self.parameters()))

    seen = []
    with pytest.warns(co.FallbackWarning, match="on_before_optimizer_step"):
        fitted(Watching(strict=False), batches())
    assert seen == [True] * 3
