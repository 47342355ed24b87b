"""Each optimizer stated once: its state, its choices and its math. A variant subclasses one of these."""

from compiled_optim.rules.adadelta import AdadeltaRule
from compiled_optim.rules.adafactor import AdafactorRule
from compiled_optim.rules.adagrad import AdagradRule
from compiled_optim.rules.adam import AdamRule
from compiled_optim.rules.adamax import AdamaxRule
from compiled_optim.rules.ademamix import AdEMAMixRule
from compiled_optim.rules.asgd import ASGDRule
from compiled_optim.rules.lamb import LambRule
from compiled_optim.rules.lars import LarsRule
from compiled_optim.rules.lion import LionRule
from compiled_optim.rules.muon import MuonRule
from compiled_optim.rules.nadam import NAdamRule
from compiled_optim.rules.normuon import NorMuonRule
from compiled_optim.rules.prodigy import ProdigyRule
from compiled_optim.rules.radam import RAdamRule
from compiled_optim.rules.rmsprop import RMSpropRule
from compiled_optim.rules.rprop import RpropRule
from compiled_optim.rules.schedule_free import AdamWScheduleFreeRule
from compiled_optim.rules.sgd import SGDRule

__all__ = [
    "ASGDRule",
    "AdEMAMixRule",
    "AdadeltaRule",
    "AdafactorRule",
    "AdagradRule",
    "AdamRule",
    "AdamWScheduleFreeRule",
    "AdamaxRule",
    "LambRule",
    "LarsRule",
    "LionRule",
    "MuonRule",
    "NAdamRule",
    "NorMuonRule",
    "ProdigyRule",
    "RAdamRule",
    "RMSpropRule",
    "RpropRule",
    "SGDRule",
]
