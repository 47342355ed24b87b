"""Lightning Fabric."""

import pytest
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision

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
        plugins = [MixedPrecision("16-mixed", "cpu", scaler)] if scaler else []
        self.fabric = Fabric(accelerator="cpu", devices=1, plugins=plugins)
        self.clips, model = choice.max_grad_norm is None, Network(seed)
        self.optimizer = choice(groups(model))
        self.model, self.proxy = self.fabric.setup(model, self.optimizer)
        self.schedule = one_cycle(self.proxy)
        self.state = {"model": self.model, "optimizer": self.proxy, "schedule": self.schedule}
        if scaler:
            self.state["scaler"] = scaler

    def epochs(self, count):
        for index, batch in enumerate([*batches()] * count):
            self.fabric.backward(self.model(*batch)["loss"] / 2)
            if index % 2:
                if self.clips:
                    self.fabric.clip_gradients(
                        self.model, self.proxy, max_norm=MAX_NORM, error_if_nonfinite=False
                    )
                self.proxy.step()
                self.schedule.step()
                self.proxy.zero_grad()
        return self


def resumed(first, second):
    first.fabric.save("last.ckpt", first.state)
    second.fabric.load("last.ckpt", second.state, weights_only=True)
    return second


@choices("AdamW", "SGD")
def test_trains_and_resumes(choice):
    reference = Run(choice.reference).epochs(2).optimizer
    assert_same_training(Run(choice).epochs(2).optimizer, reference)
    for saver in (choice, choice.reference):
        assert_same_training(
            resumed(Run(saver).epochs(1), Run(choice, seed=9)).epochs(1).optimizer, reference
        )


@pytest.mark.parametrize("max_grad_norm", [None, MAX_NORM], ids=["Fabric clips", "we clip"])
@scalers
def test_fp16_with_a_scaler(max_grad_norm, make_scaler, torchs_scaler):
    choice = Choice(max_grad_norm=max_grad_norm)
    reference = Run(choice.reference, scaler=torchs_scaler()).epochs(3)
    assert 0 < reference.optimizer.state_dict()["state"][0]["step"] < 9, "some steps should be skipped"
    first = Run(choice, scaler=make_scaler()).epochs(1)
    second = resumed(first, Run(choice, seed=9, scaler=make_scaler())).epochs(2)
    assert_same_training(second.optimizer, reference.optimizer)
    assert second.state["scaler"].state_dict() == reference.state["scaler"].state_dict()


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@choices("AdamW")
def test_a_scheduler_on_the_proxy_sees_the_step(choice):
    assert_compiled(Run(choice).epochs(1).proxy)


@choices("AdamW")
def test_wrapper_is_compiled(choice):
    run = Run(choice.uncompiled)
    assert co.compile_step(run.proxy, strict=True) is run.proxy
    assert_same_training(run.epochs(2).optimizer, Run(choice.reference).epochs(2).optimizer)
    assert_compiled(run.proxy)
