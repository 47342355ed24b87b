"""PyTorch optimizer steps, traced once, fused and compiled. Start with `AdamW` or `compile_step`."""

import sys as _sys
from types import ModuleType as _ModuleType

from torch import optim as _optim
from torch.optim import LBFGS, Optimizer, SparseAdam, lr_scheduler, swa_utils

from compiled_optim import rules
from compiled_optim._torch import features as _features
from compiled_optim.amp.scaler import AmpScaler, GradScaler
from compiled_optim.frontends.capture import capture
from compiled_optim.frontends.compile_step import compile_step, explain
from compiled_optim.frontends.compile_step import restore_compiled as _restore_compiled
from compiled_optim.frontends.deepspeed.engine import use_in_deepspeed
from compiled_optim.frontends.in_backward import step_in_backward
from compiled_optim.frontends.one_pass import step_and_copy
from compiled_optim.frontends.train_step import compile_train_step
from compiled_optim.measure.benchmark import benchmark
from compiled_optim.optim.ademamix import AdEMAMix
from compiled_optim.optim.base import RuleOptimizer
from compiled_optim.optim.classes import (
    ASGD,
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
)
from compiled_optim.optim.fused_adam import FusedAdam
from compiled_optim.optim.fused_sgd import FusedSGD
from compiled_optim.optim.layerwise import Lamb, Lars
from compiled_optim.optim.lion import Lion
from compiled_optim.optim.moving import optimizer_to
from compiled_optim.optim.muon import Muon, NorMuon
from compiled_optim.optim.muon_groups import muon_groups
from compiled_optim.optim.prodigy import Prodigy
from compiled_optim.optim.schedule_free import AdamWScheduleFree
from compiled_optim.optim.trainer import use_in_trainer
from compiled_optim.rules.rule import Rule
from compiled_optim.targets.ascend.graph_passes import install_ascend_passes
from compiled_optim.targets.base import FallbackWarning

swap_in_optimizer_params_and_state = _features.from_torch_optim(_features.SWAP_IN)

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "AmpScaler",
    "FallbackWarning",
    "FusedAdam",
    "FusedSGD",
    "GradScaler",
    "Lamb",
    "Lars",
    "Lion",
    "Muon",
    "NAdam",
    "NorMuon",
    "Optimizer",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Rprop",
    "Rule",
    "RuleOptimizer",
    "SparseAdam",
    "benchmark",
    "capture",
    "compile_step",
    "compile_train_step",
    "explain",
    "install_ascend_passes",
    "lr_scheduler",
    "muon_groups",
    "optimizer_to",
    "rules",
    "step_and_copy",
    "step_in_backward",
    "swa_utils",
    "swap_in_optimizer_params_and_state",
    "use_in_deepspeed",
    "use_in_trainer",
]

# Whatever a newer torch adds to torch.optim is here too.
for _name in _optim.__all__:
    if _name not in __all__:
        __all__ += [_name]
        globals()[_name] = getattr(_optim, _name)
    if isinstance(globals()[_name], _ModuleType):  # For `from compiled_optim.lr_scheduler import ...`.
        _sys.modules[f"{__name__}.{_name}"] = globals()[_name]

# Pickles name these by their module, which must outlast any reshuffle of the files.
for _public in map(globals().__getitem__, __all__):
    if isinstance(_public, type) and _public.__module__.startswith(__name__):
        _public.__module__ = __name__
_restore_compiled.__module__, _restore_compiled.__qualname__ = __name__, "_restore_compiled"
