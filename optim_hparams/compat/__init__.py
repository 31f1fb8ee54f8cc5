"""Other projects' function and class names, as thin layers over this library."""

from .decayable import can_use_foreach, can_use_fused, separate_decayable_params
from .pi_limit import GClipWrapper, InfSGD
from .pi_limit_schedules import InfCosineAnnealingLR, InfExpAnnealingLR, InfLinearLR, InfMultiStepLR, MultiStepGClip
from .super_gradients import build_optimizer, separate_zero_wd_params_groups_for_optimizer

__all__ = [
    "GClipWrapper",
    "InfCosineAnnealingLR",
    "InfExpAnnealingLR",
    "InfLinearLR",
    "InfMultiStepLR",
    "InfSGD",
    "MultiStepGClip",
    "build_optimizer",
    "can_use_foreach",
    "can_use_fused",
    "separate_decayable_params",
    "separate_zero_wd_params_groups_for_optimizer",
]
