"""The optimizers. They are ordinary `torch.optim.Optimizer`s and need no hparams."""

from ..backends.choice import BackendError
from ..params.record import Norms, Record
from ..step.pending import NonFiniteGradientError, TooManySkipsError
from .adafactor import Adafactor, AdafactorHF
from .adam import Adam, AdamW, DecoupledAdamW, RAdam
from .ademamix import AdEMAMix
from .adoption import adopt
from .base import ClippingOptimizer
from .check import check_backends
from .clip import Clip
from .fused import FusedOptimizer
from .lamb import LARS, Lamb
from .lion import DecoupledLionW, Lion
from .muon import Muon
from .options import Options
from .prodigy import Prodigy
from .rmsprop import RMSprop, RMSpropTF
from .schedule_free import AdamWScheduleFree
from .sgd import SGD, DecoupledSGDW
from .wrapped import averaged, recording, set_clip, stepping_in_backward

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
    "ClippingOptimizer",
    "DecoupledAdamW",
    "DecoupledLionW",
    "DecoupledSGDW",
    "FusedOptimizer",
    "Lamb",
    "Lion",
    "Muon",
    "NonFiniteGradientError",
    "Norms",
    "Options",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "RMSpropTF",
    "Record",
    "TooManySkipsError",
    "adopt",
    "averaged",
    "check_backends",
    "recording",
    "set_clip",
    "stepping_in_backward",
]
