"""The optimizers. They are ordinary `torch.optim.Optimizer`s and need no hparams."""

from ..backends.choice import BackendError
from ..step.pending import NonFiniteGradientError, TooManySkipsError
from .adafactor import Adafactor, AdafactorHF
from .adam import Adam, AdamW, DecoupledAdamW, RAdam
from .ademamix import AdEMAMix
from .adoption import adopt
from .check import check_backends
from .clip import Clip
from .fused import FusedOptimizer
from .lamb import LARS, Lamb
from .lion import DecoupledLionW, Lion
from .muon import Muon
from .prodigy import Prodigy
from .reach import averaged, recording, set_clip, stepping_in_backward
from .rmsprop import RMSprop, RMSpropTF
from .schedule_free import AdamWScheduleFree
from .sgd import SGD, DecoupledSGDW

__all__ = [
    "LARS",
    "SGD",
    "AdEMAMix",
    "Adafactor",
    "AdafactorHF",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "BackendError",
    "Clip",
    "DecoupledAdamW",
    "DecoupledLionW",
    "DecoupledSGDW",
    "FusedOptimizer",
    "Lamb",
    "Lion",
    "Muon",
    "NonFiniteGradientError",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "RMSpropTF",
    "TooManySkipsError",
    "adopt",
    "averaged",
    "check_backends",
    "recording",
    "set_clip",
    "stepping_in_backward",
]
