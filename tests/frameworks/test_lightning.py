"""Lightning's Trainer."""

import lightning
import pytest
import torch
from lightning.fabric.utilities.optimizer import _optimizer_to_device
from lightning.pytorch.plugins import MixedPrecision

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
from tests.support.twins import Twins, parameters

pytestmark = pytest.mark.filterwarnings("ignore:.*does not have many workers")


class Module(lightning.LightningModule):
    def __init__(self, choice, seed=0, **options):
        super().__init__()
        self.network, self.choice, self.options = Network(seed), choice, options

    def training_step(self, batch):
        return self.network(*batch)["loss"]

    def configure_optimizers(self):
        optimizer = self.choice(groups(self), **self.options)
        return [optimizer], [{"scheduler": one_cycle(optimizer), "interval": "step"}]


def fit(module, epochs, checkpoint=None, scaler=None, **options):
    if module.automatic_optimization:
        options = {"accumulate_grad_batches": 2, "gradient_clip_val": MAX_NORM, **options}
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        plugins=[MixedPrecision("16-mixed", "cpu", scaler)] if scaler else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(module, batches(), ckpt_path=checkpoint, weights_only=True)
    trainer.save_checkpoint("last.ckpt")
    return trainer.optimizers[0]


@choices("AdamW", "SGD")
def test_trains_and_resumes(choice):
    reference = fit(Module(choice.reference), 2)
    assert_same_training(fit(Module(choice), 2), reference)
    for saver in (choice, choice.reference):
        fit(Module(saver), 1)
        assert_same_training(fit(Module(choice, seed=9), 2, "last.ckpt"), reference)


def test_our_clipping_sees_the_closures_gradients():
    ours = fit(Module(Choice(max_grad_norm=MAX_NORM)), 2, gradient_clip_val=None)
    assert_same_training(ours, fit(Module(Choice().reference), 2))


def test_bf16_autocast():
    assert_same_training(*(fit(Module(c), 2, precision="bf16-mixed") for c in (Choice(), Choice().reference)))


@choices("AdamW")
@scalers
def test_fp16_with_a_scaler(choice, make_scaler, torchs_scaler):
    scaler, expected = make_scaler(), torchs_scaler()
    reference = fit(Module(choice.reference), 3, scaler=expected)
    assert 0 < reference.state_dict()["state"][0]["step"] < 9, "some steps should be skipped"
    fit(Module(choice), 1, scaler=make_scaler())
    assert_same_training(fit(Module(choice, seed=9), 3, "last.ckpt", scaler), reference)
    assert scaler.state_dict() == expected.state_dict()


def test_fused_true_does_not_stop_lightning_from_clipping():
    ours = fit(Module(Choice(), fused=True), 2, scaler=co.GradScaler(init_scale=8.0))
    reference = fit(Module(Choice().reference), 2, scaler=torch.amp.GradScaler("cpu", init_scale=8.0))
    assert_same_training(ours, reference)


class ManualModule(Module):
    def __init__(self, choice):
        super().__init__(choice)
        self.automatic_optimization = False

    def training_step(self, batch):
        proxy = self.optimizers()
        proxy.zero_grad()
        self.manual_backward(self.network(*batch)["loss"])
        self.clip_gradients(proxy, MAX_NORM, "norm")
        proxy.step()
        self.lr_schedulers().step()


@choices("AdamW")
def test_manual_optimization_through_the_proxy(choice):
    module = ManualModule(choice)
    assert_same_training(fit(module, 2), fit(ManualModule(choice.reference), 2))
    assert_compiled(module.optimizers())


@pytest.mark.parametrize("cls", [Module, ManualModule])
@choices("AdamW")
def test_wrapper_is_compiled(choice, cls):
    module = cls(choice.uncompiled)
    module.on_train_start = lambda: co.compile_step(module.optimizers(), strict=True)
    assert_same_training(fit(module, 2), fit(cls(choice.reference), 2))


@pytest.mark.parametrize("library", [co, torch.optim], ids=["ours", "stock"])
@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_state_that_lightning_moved_is_the_state_that_is_updated(name, options, library, monkeypatch):
    twins = Twins(name, parameters([(7, 5), (33,), ()]), library=library, **options).step(3)
    old = [t for state in twins.optimizer.state.values() for key, t in state.items() if key != "step"]
    values = [tensor.clone() for tensor in old]
    with monkeypatch.context() as patch:
        # Between real devices a move is a copy; from the CPU to the CPU it would do nothing.
        patch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: tensor.clone())
        _optimizer_to_device(twins.optimizer, "cpu")
    twins.step(3).check()
    assert_compiled(twins.optimizer)
    torch.testing.assert_close(old, values, rtol=0, atol=0)
