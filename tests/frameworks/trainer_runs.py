"""A stock Trainer beside one in graph mode. The CPU's tests and torchair's share them."""

import contextlib
import os
from unittest import mock

import accelerate
import torch
import transformers

import compiled_optim as co
from tests.distributed.training import whole
from tests.frameworks.conftest import reset_accelerate
from tests.support.hugging_face import MODELS, VOCABULARY


@contextlib.contextmanager
def as_under_torchrun():
    """In one of the two test ranks, whose group exists already."""
    rank = str(torch.distributed.get_rank())
    launch = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    with mock.patch.dict(os.environ, launch, MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1"):
        try:
            yield
        finally:
            reset_accelerate()


@contextlib.contextmanager
def with_fsdp_on_cpus():
    """Accelerate takes up an FSDP plugin only on accelerators. This sets its state as it would there."""
    start, clip = accelerate.Accelerator.__init__, accelerate.Accelerator.clip_grad_norm_

    def start_with_fsdp(self, *args, fsdp_plugin, **kwargs):
        start(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if self.mixed_precision != "no":
            fsdp_plugin.set_mixed_precision(self.mixed_precision)
        self.state.distributed_type, self.state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin

    def clip_with_whole_norm(*args):  # On torch 2.7, the stock Trainer would log this rank's share of it.
        return whole(clip(*args))

    methods = {"__init__": start_with_fsdp, "clip_grad_norm_": clip_with_whole_norm}
    with as_under_torchrun(), mock.patch.multiple(accelerate.Accelerator, **methods):
        yield


def texts(count):
    """Of one padded length, with different numbers of tokens to predict."""
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(VOCABULARY, (count, 6), generator=generator)
    masks = (torch.arange(6) < torch.randint(3, 7, (count, 1), generator=generator)).long()
    labels = tokens.masked_fill(masks == 0, -100)
    return [
        {"input_ids": t, "attention_mask": m, "labels": y}
        for t, m, y in zip(tokens, masks, labels, strict=True)
    ]


def trainer_of(folder, name="llama", cls=transformers.Trainer, options=(), **settings):
    """Two epochs of five batches on each rank, so that each ends in a short accumulation."""
    torch.manual_seed(0)
    model, _ = MODELS[name](None)
    arguments = {
        **{"num_train_epochs": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3},
        **{"learning_rate": 1e-2, "adam_epsilon": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.5},
        **{"warmup_steps": 1, "logging_steps": 1, "eval_strategy": "epoch", "save_steps": 3},
        **{"use_cpu": True, "report_to": "none", "disable_tqdm": True, "optim": "adamw_torch", **settings},
    }
    arguments = transformers.TrainingArguments(folder, **arguments)
    data = {"train_dataset": texts(10 * arguments.world_size), "eval_dataset": texts(4)}
    trainer = cls(model, arguments, **data, **dict(options))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def outcome(trainer, checkpoint=None):
    trainer.train(resume_from_checkpoint=checkpoint)
    names = "loss", "grad_norm", "learning_rate", "eval_loss"
    logs = [
        {name: float(entry[name]) for name in names if name in entry} for entry in trainer.state.log_history
    ]
    weights = {name: whole(weight) for name, weight in trainer.model.state_dict().items()}
    return {"logs": logs, "weights": weights}


def assert_equals_stock(
    folder, target="auto", tolerance=1e-5, strict=True, prepare=lambda trainer: trainer, **settings
):
    expected = outcome(prepare(trainer_of(folder / "stock", **settings)))
    ours = prepare(trainer_of(folder / "ours", **settings))
    found = outcome(co.use_in_trainer(ours, graph_mode=True, target=target, strict=strict))
    torch.testing.assert_close(found, expected, rtol=10 * tolerance, atol=tolerance, equal_nan=True)
    assert sum("grad_norm" in entry for entry in found["logs"]) == 4
    return ours, found
