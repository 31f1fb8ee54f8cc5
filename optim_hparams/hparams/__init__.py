"""The yahp dataclasses and their registries. Only this package imports yahp."""

from .clip import ClipHparams
from .groups import LayerDecayHparams, ParamGroupsHparams
from .kernel import KernelHparams
from .optimizer import OptimizerHparams
from .optimizers import (
    AdamHparams,
    AdamWHparams,
    DecoupledAdamWHparams,
    DecoupledLionWHparams,
    DecoupledSGDWHparams,
    LionHparams,
    RAdamHparams,
    RMSpropHparams,
    RMSpropTFHparams,
    SGDHparams,
)
from .registration import optimizer_registry, register_optimizer
from .schedulers import SchedulerHparams, scheduler_registry
from .signature import auto

__all__ = [
    "AdamHparams",
    "AdamWHparams",
    "ClipHparams",
    "DecoupledAdamWHparams",
    "DecoupledLionWHparams",
    "DecoupledSGDWHparams",
    "KernelHparams",
    "LayerDecayHparams",
    "LionHparams",
    "OptimizerHparams",
    "ParamGroupsHparams",
    "RAdamHparams",
    "RMSpropHparams",
    "RMSpropTFHparams",
    "SGDHparams",
    "SchedulerHparams",
    "auto",
    "optimizer_registry",
    "register_optimizer",
    "scheduler_registry",
]
