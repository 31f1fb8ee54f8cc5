"""The optimizers. They are ordinary `torch.optim.Optimizer`s and need no hparams."""

from ..backends.choice import BackendError
from ..step.skipping import NonFiniteGradientError, TooManySkipsError
from .adafactor import Adafactor, AdafactorHF
from .adam import Adam, AdamW, DecoupledAdamW, RAdam
from .ademamix import AdEMAMix
from .check import check_backends
from .clip import Clip
from .fused import FusedOptimizer
from .lamb import LARS, Lamb
from .lion import DecoupledLionW, Lion
from .muon import Muon
from .reach import recording, set_clip
from .rmsprop import RMSprop, RMSpropTF
from .sgd import SGD, DecoupledSGDW

__all__ = [
    "LARS",
    "SGD",
    "AdEMAMix",
    "Adafactor",
    "AdafactorHF",
    "Adam",
    "AdamW",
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
    "RAdam",
    "RMSprop",
    "RMSpropTF",
    "TooManySkipsError",
    "check_backends",
    "recording",
    "set_clip",
]
