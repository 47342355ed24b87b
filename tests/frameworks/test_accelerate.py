"""Accelerate."""

import pytest
import torch
from accelerate import Accelerator

import compiled_optim as co
from tests.frameworks.runs import (
    MAX_NORM,
    Choice,
    Network,
    assert_compiled,
    assert_same_training,
    batches,
    choices,
    groups,
    one_cycle,
    scalers,
)


class Run:
    def __init__(self, choice, seed=0, scaler=None):
        self.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        self.clips, self.skipped = choice.max_grad_norm is None, []
        if scaler:  # Accelerate makes a scaler only for an accelerator, but uses one on any device.
            self.accelerator.scaler = scaler
        model = Network(seed)
        self.optimizer = choice(groups(model))
        self.model, self.wrapper, self.loader, self.schedule = self.accelerator.prepare(
            model, self.optimizer, batches(), one_cycle(self.optimizer)
        )

    def epochs(self, count):
        accelerator = self.accelerator
        for batch in (batch for _ in range(count) for batch in self.loader):
            with accelerator.accumulate(self.model):
                with torch.autocast("cpu", torch.float16, enabled=accelerator.scaler is not None):
                    loss = self.model(*batch)["loss"]
                accelerator.backward(loss)
                if accelerator.sync_gradients and self.clips:
                    if accelerator.scaler:
                        accelerator.scaler.unscale_(self.optimizer)
                    accelerator.clip_grad_norm_(self.model.parameters(), MAX_NORM)
                self.wrapper.step()
                self.schedule.step()
                self.wrapper.zero_grad()
                if accelerator.sync_gradients:
                    self.skipped.append(self.wrapper.step_was_skipped)
        return self


def resumed(first, second):
    first.accelerator.save_state("checkpoint")
    second.accelerator.load_state("checkpoint")
    return second


@choices("AdamW", "SGD")
def test_trains_and_resumes(choice):
    reference = Run(choice.reference).epochs(2).optimizer
    assert_same_training(Run(choice).epochs(2).optimizer, reference)
    for saver in (choice, choice.reference):
        assert_same_training(
            resumed(Run(saver).epochs(1), Run(choice, seed=9)).epochs(1).optimizer, reference
        )


@choices("AdamW")
def test_rolls_back_to_a_checkpoint(choice):
    run = Run(choice).epochs(1)
    run.accelerator.save_state("checkpoint")
    run.epochs(1).accelerator.load_state("checkpoint")
    assert_same_training(run.epochs(1).optimizer, Run(choice.reference).epochs(2).optimizer)


@pytest.mark.parametrize(
    "choice",
    [Choice(), Choice(library=torch.optim), Choice(max_grad_norm=MAX_NORM)],
    ids=["ours", "stock", "our clipping"],
)
@scalers
def test_fp16_with_a_scaler(choice, make_scaler, torchs_scaler):
    reference = Run(choice.reference, scaler=torchs_scaler()).epochs(3)
    first = Run(choice, scaler=make_scaler()).epochs(1)
    second = resumed(first, Run(choice, seed=9, scaler=make_scaler())).epochs(2)
    assert first.skipped + second.skipped == reference.skipped and set(reference.skipped) == {True, False}
    assert second.accelerator.scaler.state_dict() == reference.accelerator.scaler.state_dict()
    assert_same_training(second.optimizer, reference.optimizer)


@pytest.mark.parametrize("which", ["optimizer", "wrapper"])
@pytest.mark.parametrize("scaled", [False, True], ids=["fp32", "fp16"])
@choices("AdamW")
def test_compiled_after_prepare(choice, scaled, which):
    run, reference = (
        Run(each, scaler=torch.amp.GradScaler("cpu", init_scale=8.0) if scaled else None)
        for each in (choice.uncompiled, choice.reference)
    )
    assert co.compile_step(getattr(run, which), strict=True) is getattr(run, which)
    assert_same_training(run.epochs(2).optimizer, reference.epochs(2).optimizer)


def test_wrapper_is_explained():
    assert_compiled(Run(Choice()).epochs(1).wrapper)
