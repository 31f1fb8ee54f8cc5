"""What is known of each optimizer's scale: where its best lr usually lies, and what its weight decay does."""

from __future__ import annotations

import dataclasses

from ..compiler.decay import DECOUPLED, L2, SCALED
from ..hparams import OptimizerHparams
from ..hparams.base import default_of
from ..hparams.optimizers import BUILT_IN
from .section import SearchRange

SHRINKS = SearchRange(1e-6, 9e-4, is_log=True)  # the share of each weight that one step's decay takes away

# Each range spans a factor of 10 to either side of these.
_USUAL_LRS = {
    "adam": 1e-3, "adamw": 1e-3, "decoupled_adamw": 1e-3, "radam": 3e-3, "ademamix": 1e-3, "adamw_schedule_free": 3e-3,
    "lion": 3e-4, "decoupled_lionw": 3e-4, "muon": 0.02, "lamb": 3e-3, "adafactor": 0.01, "adafactor_hf": 1e-3,
    "rmsprop": 1e-3, "rmsprop_tf": 1e-3, "sgd": 2.0, "decoupled_sgdw": 2.0, "lars": 5.0,
}  # fmt: skip
_ADD_UP_MOMENTUM = ("sgd", "decoupled_sgdw", "lars", "rmsprop", "rmsprop_tf")  # their lr above is without momentum
_FOLLOW_THE_GRADIENT = ("sgd", "decoupled_sgdw", "lars")  # their step is proportional to it

_USUAL_GRADIENT = 0.01  # which an adaptive optimizer divides its L2 penalty by
_PRODIGYS_USUAL_STEP = 1e-3


def _built_in_key(hparams: OptimizerHparams) -> str | None:
    return next((key for key, cls in BUILT_IN.items() if cls.optimizer_cls is hparams.optimizer_cls), None)


def _momentum_gain(hparams: OptimizerHparams) -> float:
    """How many times as far a steady gradient moves the weights as it would without momentum."""
    values = hparams._values()
    if _built_in_key(hparams) not in _ADD_UP_MOMENTUM or not values["momentum"]:
        return 1.0
    return max(1 - values.get("dampening", 0), 1e-3) / max(1 - values["momentum"], 1e-3)


def usual_lr(hparams: OptimizerHparams) -> float | None:
    """The middle of an automatic range of lrs, or None if there is no lr. Another library's class gives its default."""
    key = _built_in_key(hparams)
    if key in _USUAL_LRS:
        return _USUAL_LRS[key] / _momentum_gain(hparams) * (10 if hparams._values().get("scale_parameter") else 1)
    defaults = {field.name: default_of(field) for field in dataclasses.fields(hparams)}
    candidates = () if key == "prodigy" else (defaults.get("lr"), hparams._values().get("lr"))
    return next((float(lr) for lr in candidates if isinstance(lr, int | float) and lr > 0), None)


def shrink_per_decay(hparams: OptimizerHparams) -> float:
    """The shrink of a step for a `weight_decay` of 1. For an adaptive optimizer's L2 penalty, it is a rough figure."""
    key, values = _built_in_key(hparams), hparams._values()
    style = getattr(hparams.optimizer_cls, "decay_style_of", lambda values: SCALED)(values)  # others' is not known
    if style == DECOUPLED:
        return 1.0
    lr = (values.get("lr") or 1e-3) * (_PRODIGYS_USUAL_STEP if key == "prodigy" else 1)
    if style != L2:
        return lr
    return lr * _momentum_gain(hparams) / (1 if key in _FOLLOW_THE_GRADIENT else _USUAL_GRADIENT)
