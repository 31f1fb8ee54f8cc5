"""The yahp dataclasses and their registries. Outside this package, only `integrations.yahp` imports yahp."""

from .clip import ClipHparams
from .groups import LayerDecayHparams, ParamGroupsHparams
from .kernel import KernelHparams
from .optimizer import OptimizerHparams
from .optimizers import (
    AdafactorHFHparams,
    AdafactorHparams,
    AdamHparams,
    AdamWHparams,
    AdamWScheduleFreeHparams,
    AdEMAMixHparams,
    DecoupledAdamWHparams,
    DecoupledLionWHparams,
    DecoupledSGDWHparams,
    LambHparams,
    LARSHparams,
    LionHparams,
    MuonHparams,
    ProdigyHparams,
    RAdamHparams,
    RMSpropHparams,
    RMSpropTFHparams,
    SGDHparams,
)
from .registration import optimizer_registry, register_optimizer
from .schedule import Run, SchedulerHparams
from .schedule_registry import register_scheduler, scheduler_registry
from .signature import auto

__all__ = [
    "AdEMAMixHparams",
    "AdafactorHFHparams",
    "AdafactorHparams",
    "AdamHparams",
    "AdamWHparams",
    "AdamWScheduleFreeHparams",
    "ClipHparams",
    "DecoupledAdamWHparams",
    "DecoupledLionWHparams",
    "DecoupledSGDWHparams",
    "KernelHparams",
    "LARSHparams",
    "LambHparams",
    "LayerDecayHparams",
    "LionHparams",
    "MuonHparams",
    "OptimizerHparams",
    "ParamGroupsHparams",
    "ProdigyHparams",
    "RAdamHparams",
    "RMSpropHparams",
    "RMSpropTFHparams",
    "Run",
    "SGDHparams",
    "SchedulerHparams",
    "auto",
    "optimizer_registry",
    "register_optimizer",
    "register_scheduler",
    "scheduler_registry",
]
