"""Prodigy and schedule-free AdamW in Trainer and Accelerate, beside their authors' packages."""

import prodigyopt
import pytest
import torch
from accelerate import Accelerator

import compiled_optim as co
from tests.frameworks.runs import Network, assert_compiled, batches
from tests.frameworks.test_trainer import language_model, trained, trainer
from tests.support.authors import AUTHORS, USUAL, assert_agree

FREE = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant", "learning_rate": 0.01}


@pytest.mark.parametrize("eval_steps", [4, 3], ids=["saved in eval mode", "saved in train mode"])
def test_trainer_evaluates_the_averages_and_resumes(eval_steps):
    def build(folder, seed=0):
        settings = {**FREE, "eval_strategy": "steps", "eval_steps": eval_steps}
        texts = [{"input_ids": torch.arange(6), "labels": torch.arange(6)}]
        return trainer(language_model(seed), folder, settings, eval_dataset=texts)

    def losses(own):
        return [entry["eval_loss"] for entry in own.state.log_history if "eval_loss" in entry]

    reference = trained(theirs := build("theirs"))
    optimizer = trained(ours := co.use_in_trainer(build("ours")))
    assert type(optimizer) is co.AdamWScheduleFree
    assert_compiled(optimizer)
    assert_agree(optimizer, reference)
    assert losses(ours) == pytest.approx(losses(theirs), rel=1e-6) and losses(ours)
    for folder in ("ours", "theirs"):
        saved = torch.load(f"{folder}/checkpoint-4/optimizer.pt")
        assert saved["param_groups"][0]["train_mode"] == (eval_steps == 3)
        assert_agree(trained(co.use_in_trainer(build("resumed", 9)), f"{folder}/checkpoint-4"), reference)


def test_prodigy_in_trainer():
    def build(folder, seed=0, **options):
        return trainer(language_model(seed), folder, {"learning_rate": 1.0}, **options)

    reference = trained(build("theirs", optimizer_cls_and_kwargs=(prodigyopt.Prodigy, {"d0": 1e-3})))
    assert_agree(trained(co.use_in_trainer(build("ours"), co.Prodigy, d0=1e-3)), reference)
    for folder in ("ours", "theirs"):
        resumed = co.use_in_trainer(build("resumed", 9), co.Prodigy)
        assert_agree(trained(resumed, f"{folder}/checkpoint-4"), reference)


def test_accelerates_wrapper_changes_the_mode():
    def run(cls):
        accelerator, model = Accelerator(cpu=True), Network()
        optimizer = cls(model.parameters(), **USUAL["AdamWScheduleFree"])
        model, wrapper, loader = accelerator.prepare(model, optimizer, batches())
        wrapper.train()
        for batch in loader:
            accelerator.backward(model(*batch)["loss"])
            wrapper.step()
            wrapper.zero_grad()
        wrapper.eval()
        assert not optimizer.param_groups[0]["train_mode"]
        return optimizer

    assert_agree(run(co.AdamWScheduleFree), run(AUTHORS["AdamWScheduleFree"]))
