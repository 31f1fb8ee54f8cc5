"""From a YAML file, flags or one line of Python to the right PyTorch optimizer, fused on CPU and GPU."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import optim
    from ._errors import ConfigError
    from .checkpoint.folder import load_checkpoint, save_checkpoint
    from .compat.decayable import can_use_foreach, can_use_fused, separate_decayable_params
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
        LambHparams,
        LARSHparams,
        LionHparams,
        MuonHparams,
        OptimizerHparams,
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
    from .tuning.api import tune

    registry = optimizer_registry

__version__ = "0.3.0"

__all__ = [
    "AdEMAMixHparams",
    "AdafactorHFHparams",
    "AdafactorHparams",
    "AdamHparams",
    "AdamWHparams",
    "AdamWScheduleFreeHparams",
    "Clip",
    "ClipHparams",
    "ConfigError",
    "DecoupledAdamWHparams",
    "DecoupledLionWHparams",
    "DecoupledSGDWHparams",
    "LARSHparams",
    "LambHparams",
    "LionHparams",
    "MuonHparams",
    "OptimizerHparams",
    "ProdigyHparams",
    "RAdamHparams",
    "RMSpropHparams",
    "RMSpropTFHparams",
    "Recipe",
    "SGDHparams",
    "SchedulerHparams",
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
_HOMES = {
    "Clip": ".optim",
    "ConfigError": "._errors",
    "Recipe": ".recipe",
    "tune": ".tuning.api",
    **dict.fromkeys(("load_checkpoint", "save_checkpoint"), ".checkpoint.folder"),
    **dict.fromkeys(("can_use_foreach", "can_use_fused", "separate_decayable_params"), ".compat.decayable"),
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name in ("optim", "rules", "hparams", "compat"):
            return importlib.import_module(f".{name}", __name__)
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = importlib.import_module(_HOMES.get(name, ".hparams"), __name__)
        return getattr(home, "optimizer_registry" if name == "registry" else name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
