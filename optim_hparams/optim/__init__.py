"""The optimizers. They are ordinary `torch.optim.Optimizer`s and need no hparams."""

from ..backends.selection import BackendError
from .adam import Adam, AdamW, DecoupledAdamW, RAdam
from .check import check_backends
from .clip import Clip
from .fused import FusedOptimizer
from .lion import DecoupledLionW, Lion
from .rmsprop import RMSprop, RMSpropTF
from .sgd import SGD, DecoupledSGDW
from .skipping import NonFiniteGradientError

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "BackendError",
    "Clip",
    "DecoupledAdamW",
    "DecoupledLionW",
    "DecoupledSGDW",
    "FusedOptimizer",
    "Lion",
    "NonFiniteGradientError",
    "RAdam",
    "RMSprop",
    "RMSpropTF",
    "check_backends",
]
