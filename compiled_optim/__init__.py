"""PyTorch optimizer steps, traced once per kind of tensor, fused and compiled."""

from compiled_optim.amp.scaler import AmpScaler, GradScaler
from compiled_optim.api import compile_step, explain
from compiled_optim.graph_mode.capture import capture
from compiled_optim.graph_mode.train_step import compile_train_step
from compiled_optim.optim.classes import SGD, Adam, AdamW
from compiled_optim.targets.ascend_passes import install_ascend_passes
from compiled_optim.targets.target import FallbackWarning

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "AmpScaler",
    "FallbackWarning",
    "GradScaler",
    "capture",
    "compile_step",
    "compile_train_step",
    "explain",
    "install_ascend_passes",
]

# Pickles name these by their module, which must outlast any reshuffle of the files.
for _public in (SGD, Adam, AdamW, AmpScaler, GradScaler, FallbackWarning):
    _public.__module__ = __name__
