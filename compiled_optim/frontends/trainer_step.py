"""A Hugging Face Trainer's `training_step` in graph mode.

The Trainer keeps its loop. The last batch of an update takes the step too, so the clipping and the step that
the Trainer calls afterwards find their work done.
"""

import contextlib
import functools
import inspect
import math
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from compiled_optim.frontends import method, wrappers
from compiled_optim.frontends.compile_step import compile_step, executor_of, settings_of
from compiled_optim.frontends.training.runner import Runner
from compiled_optim.step.stepper import stepper_of

_SETTINGS, _STEP = "_compiled_optim_settings", "_compiled_optim_step"
# A callback's events between backward and `zero_grad`.
_EVENTS = "on_pre_optimizer_step", "on_optimizer_step"


def require_plain_loop(trainer: Any) -> None:
    accelerator = trainer.accelerator
    parallelism = getattr(accelerator, "parallelism_config", None)
    obstacles = {
        "DeepSpeed, whose engine runs backward and the step": trainer.is_deepspeed_enabled,
        "torch_compile=True, which compiles the model another way": trainer.args.torch_compile,
        "DataParallel. Start one process for each device, with torchrun": trainer.args.n_gpu > 1,
        "FSDP1. Set fsdp_config={'version': 2}": trainer.is_fsdp_enabled and not accelerator.is_fsdp2,
        f"{type(trainer).__name__}, whose training_step does not call Trainer's": any(
            "training_step" not in inspect.unwrap(cls.training_step).__code__.co_names
            for cls in _classes_with(trainer, "training_step")[:-1]
        ),
        "tensor, context or sequence parallelism": getattr(parallelism, "non_data_parallel_size", 1) > 1,
    }
    for obstacle in (text for text, is_present in obstacles.items() if is_present):
        raise ValueError(f"graph_mode=True cannot serve {obstacle}")


def _classes_with(trainer: Any, method_name: str) -> list[Any]:
    """The trainer's classes that define this method, with `Trainer` last."""
    classes = [cls for cls in type(trainer).__mro__ if cls.__module__ != __name__]
    return [cls for cls in classes if method_name in vars(cls)]


def train_in_graph_mode(trainer: Any, settings: dict[str, Any]) -> None:
    """Insert our `training_step` into the trainer's class, to override `Trainer`'s but no subclass's.

    Args:
        settings: for `compile_step`.
    """
    vars(trainer).update({_SETTINGS: settings, _STEP: None})
    cls, ours = type(trainer), _graph_trainer(_classes_with(trainer, "training_step")[-1])
    if not issubclass(cls, ours):
        trainer.__class__ = type(cls.__name__, (ours,) if cls is ours.__base__ else (cls, ours), {})


@functools.cache
def _graph_trainer(stock: type) -> type:
    def training_step(self: Any, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        step = vars(self)[_STEP]
        if step is None or step.model is not model or step.wrapper is not self.optimizer:
            step = vars(self)[_STEP] = _Step(self, model)
        return step(inputs, num_items_in_batch)

    return type("GraphModeTrainer", (stock,), {"training_step": training_step})


class _Step:
    """Serves one model and optimizer. With `model_init`, a trainer makes new ones for each run."""

    def __init__(self, trainer: Any, model: Any) -> None:
        self._trainer, self.model, self.wrapper = trainer, model, trainer.optimizer
        self._optimizer, self._stand_ins = wrappers.innermost(self.wrapper), contextlib.ExitStack()
        settings, earlier = vars(trainer)[_SETTINGS], settings_of(self._optimizer)
        if not earlier or any(earlier[name] != value for name, value in settings.items()):
            compile_step(self._optimizer, **{**earlier, **settings})

        def loss_of(inputs: Any, items: Any, divisor: Tensor) -> Tensor:
            # It may take the labels out of the batch, and a call that goes down a rung needs them again.
            return trainer.compute_loss(model, {**inputs}, num_items_in_batch=items) / divisor

        self._runner = Runner(loss_of, [self.wrapper], None, trainer.accelerator.gradient_accumulation_steps)

    def __call__(self, inputs: Any, items: Any) -> Tensor:
        trainer, arguments = self._trainer, self._trainer.args
        self.model.train()
        if callable(getattr(self.wrapper, "train", None)):  # Schedule-free optimizers have modes.
            self.wrapper.train()
        inputs = trainer._prepare_inputs(inputs)
        if (period := arguments.torch_empty_cache_steps) and trainer.state.global_step % period == 0:
            getattr(torch.get_device_module(arguments.device), "empty_cache", bool)()
        # As tensors, since a number would be a constant of the graph.
        divisor = torch.full((), self._divisor(items), dtype=torch.float32, device=arguments.device)
        items = items if items is None else torch.as_tensor(items, device=arguments.device)
        self._stand_ins.close()
        updates = trainer.accelerator.sync_gradients and self._takes_the_step()
        stepper = stepper_of(self._optimizer)
        clips_at = min(stepper.max_grad_norm or math.inf, self._max_norm())
        with (
            mock.patch.object(stepper, "max_grad_norm", clips_at if updates else stepper.max_grad_norm),
            # `compute_loss` reads this property, whose code torch 2.7 cannot trace.
            mock.patch.object(type(arguments), "n_gpu", arguments.n_gpu),
            trainer.compute_loss_context_manager(),
        ):
            loss = self._runner.run(((dict(inputs), items, divisor), {}), self._runner.begin(updates))
        if updates:
            norm, enter = self._optimizer.grad_norm.clone(), self._stand_ins.enter_context
            enter(mock.patch.object(trainer.accelerator, "clip_grad_norm_", lambda *_, **__: norm))
            enter(mock.patch.object(self.wrapper, "step", lambda *_, **__: self._stand_ins.close()))
        return loss

    def _takes_the_step(self) -> bool:
        """Whether `training_step` may also step.

        If not, it leaves the gradients in `.grad` for the Trainer.
        """
        executor: Any = executor_of(self._optimizer)
        reason = self._who_needs_gradients()
        if reason and executor.target_for(self._trainer.args.device).joins_graphs:
            if executor.strict:
                raise RuntimeError(f"strict=True, and the training step cannot be one graph: {reason}")
            executor.note(f"leaving clipping and the step to the Trainer: {reason}")
        return reason is None

    def _divisor(self, items: Any) -> int:
        """What to divide a batch's loss by: the accumulation steps, or 1 if the loss is already scaled."""
        trainer = self._trainer
        is_share = getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_share is None:
            is_share = (trainer.model_accepts_loss_kwargs and items is not None) or trainer.compute_loss_func
        whole = trainer.args.gradient_accumulation_steps
        return 1 if is_share else getattr(trainer, "current_gradient_accumulation_steps", whole)

    def _max_norm(self) -> float:
        """The Trainer's clipping limit. `inf` if it has none, since it still logs the norm."""
        limit = self._trainer.args.max_grad_norm
        return limit if limit and limit > 0 else math.inf

    def _who_needs_gradients(self) -> str | None:
        trainer = self._trainer
        if not method.has_our_step(self._optimizer):
            return f"{type(self._optimizer).__name__} has a step of its own"
        for name in ("training_step", "_clip_grad_norm", "_get_grad_norm"):
            if len(classes := _classes_with(trainer, name)) > 1:
                return f"{classes[0].__name__} has its own {name}"
        for callback in trainer.callback_handler.callbacks:
            for event in _EVENTS:
                if not getattr(getattr(callback, event), "__qualname__", "").startswith("TrainerCallback."):
                    return f"{type(callback).__name__} has an {event}"
        listed = set(self._runner.params())
        if any(param.requires_grad and param not in listed for param in self.model.parameters()):
            return "the Trainer clips gradients of parameters that the optimizer lacks"
        return None
