"""What `use_in_trainer` does for a trainer that has a DeepSpeed config."""

import sys
from typing import Any

from compiled_optim.frontends import wrappers
from compiled_optim.frontends.deepspeed.engine import use_in_deepspeed
from compiled_optim.frontends.method import has_our_step


def allow_custom_optimizer(trainer: Any) -> None:
    """Have the config leave the choice of optimizer to the trainer."""
    config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
    if "optimizer" in config:
        raise ValueError(
            'DeepSpeed would build the "optimizer" of its config in place of ours. Leave that key out'
        )
    config.setdefault("zero_force_ds_cpu_optimizer", False)


def use_in_each_engine(trainer: Any) -> None:
    """Apply `use_in_deepspeed` when training begins, since each call to `train` makes a new engine."""

    class UseInDeepSpeed(sys.modules["transformers"].TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            optimizer = trainer.optimizer
            while (inner := wrappers.stepped_by(optimizer)) is not None:
                optimizer = inner
            if has_our_step(optimizer):
                use_in_deepspeed(trainer.model_wrapped)

    trainer.add_callback(UseInDeepSpeed())
