"""torch.optim's classes with our step: arguments, defaults, errors and checkpoints are inherited."""

import torch

from compiled_optim.step import entry


class Adam(torch.optim.Adam):
    """`torch.optim.Adam`, ready for `compile_step` and `torch.compile`. Eager until compiled."""

    step = entry.step


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, ready for `compile_step` and `torch.compile`. Eager until compiled."""


class SGD(torch.optim.SGD):
    """`torch.optim.SGD`, ready for `compile_step` and `torch.compile`. Eager until compiled."""

    step = entry.step
