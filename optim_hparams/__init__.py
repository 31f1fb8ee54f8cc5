"""From a YAML file, flags or one line of Python to the right PyTorch optimizer, fused on CPU and GPU."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import optim
    from ._errors import CheckpointError, ConfigError
    from .checkpoint.folder import load_checkpoint, save_checkpoint
    from .compat.decayable import can_use_foreach, can_use_fused, separate_decayable_params
    from .groups import Memory, ParamPlan, Plan
    from .hparams import (
        AdafactorHFHparams,
        AdafactorHparams,
        AdamHparams,
        AdamWHparams,
        AdamWScheduleFreeHparams,
        AdEMAMixHparams,
        ClipHparams,
        DecoupledAdamWHparams,
        DecoupledLionWHparams,
        DecoupledSGDWHparams,
        KernelHparams,
        LambHparams,
        LARSHparams,
        LionHparams,
        MuonHparams,
        OptimizerHparams,
        ParamGroupsHparams,
        ProdigyHparams,
        RAdamHparams,
        RMSpropHparams,
        RMSpropTFHparams,
        SchedulerHparams,
        SGDHparams,
        optimizer_registry,
        register_optimizer,
        register_scheduler,
        scheduler_registry,
    )
    from .optim import Clip
    from .recipe import Recipe
    from .schedules import Scheduler
    from .tuning.api import tune
    from .tuning.result import SearchResult, SearchRun, Standing

    registry = optimizer_registry

__version__ = "0.4.0"

__all__ = [
    "AdEMAMixHparams",
    "AdafactorHFHparams",
    "AdafactorHparams",
    "AdamHparams",
    "AdamWHparams",
    "AdamWScheduleFreeHparams",
    "CheckpointError",
    "Clip",
    "ClipHparams",
    "ConfigError",
    "DecoupledAdamWHparams",
    "DecoupledLionWHparams",
    "DecoupledSGDWHparams",
    "KernelHparams",
    "LARSHparams",
    "LambHparams",
    "LionHparams",
    "Memory",
    "MuonHparams",
    "OptimizerHparams",
    "ParamGroupsHparams",
    "ParamPlan",
    "Plan",
    "ProdigyHparams",
    "RAdamHparams",
    "RMSpropHparams",
    "RMSpropTFHparams",
    "Recipe",
    "SGDHparams",
    "Scheduler",
    "SchedulerHparams",
    "SearchResult",
    "SearchRun",
    "Standing",
    "can_use_foreach",
    "can_use_fused",
    "load_checkpoint",
    "optim",
    "optimizer_registry",
    "register_optimizer",
    "register_scheduler",
    "registry",
    "save_checkpoint",
    "scheduler_registry",
    "separate_decayable_params",
    "tune",
]

# Names load on first use, so a program that wants only the optimizers does not pay for yahp and YAML.
_MODULES = {  # the other names are in `hparams`
    "._errors": ("CheckpointError", "ConfigError"),
    ".checkpoint.folder": ("load_checkpoint", "save_checkpoint"),
    ".compat.decayable": ("can_use_foreach", "can_use_fused", "separate_decayable_params"),
    ".groups": ("Memory", "ParamPlan", "Plan"),
    ".optim": ("Clip",),
    ".recipe": ("Recipe",),
    ".schedules": ("Scheduler",),
    ".tuning.api": ("tune",),
    ".tuning.result": ("SearchResult", "SearchRun", "Standing"),
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name in ("optim", "rules", "hparams", "compat"):
            return importlib.import_module(f".{name}", __name__)
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = next((module for module, names in _MODULES.items() if name in names), ".hparams")
        return getattr(importlib.import_module(module, __name__), "optimizer_registry" if name == "registry" else name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
