"""The built-in optimizers' dataclasses. The fields are written out so that editors and type checkers see them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Optional

from .. import optim
from .base import described
from .optimizer import FusedHparams, OptimizerHparams
from .signature import auto, help_for

# ruff: noqa: UP045  # yahp takes no `X | None`

if TYPE_CHECKING:  # a tuple is as good as a list, but yahp knows only lists
    Floats = Sequence[float]
    Integers = Sequence[int]
else:
    Floats, Integers = list[float], list[int]


@dataclass
class AdamHparams(FusedHparams):
    """Settings of `optim_hparams.optim.Adam`."""

    optimizer_cls = optim.Adam

    lr: float = auto(optim.Adam, "lr")
    betas: Floats = auto(optim.Adam, "betas")
    eps: float = auto(optim.Adam, "eps")
    weight_decay: float = auto(optim.Adam, "weight_decay")
    amsgrad: bool = auto(optim.Adam, "amsgrad")


@dataclass
class AdamWHparams(FusedHparams):
    """Settings of `optim_hparams.optim.AdamW`."""

    optimizer_cls = optim.AdamW

    lr: float = auto(optim.AdamW, "lr")
    betas: Floats = auto(optim.AdamW, "betas")
    eps: float = auto(optim.AdamW, "eps")
    weight_decay: float = auto(optim.AdamW, "weight_decay")
    amsgrad: bool = auto(optim.AdamW, "amsgrad")


@dataclass
class DecoupledAdamWHparams(FusedHparams):
    """Settings of `optim_hparams.optim.DecoupledAdamW`."""

    optimizer_cls = optim.DecoupledAdamW

    lr: float = auto(optim.DecoupledAdamW, "lr")
    betas: Floats = auto(optim.DecoupledAdamW, "betas")
    eps: float = auto(optim.DecoupledAdamW, "eps")
    weight_decay: float = auto(optim.DecoupledAdamW, "weight_decay")
    amsgrad: bool = auto(optim.DecoupledAdamW, "amsgrad")


@dataclass
class RAdamHparams(FusedHparams):
    """Settings of `optim_hparams.optim.RAdam`."""

    optimizer_cls = optim.RAdam

    lr: float = auto(optim.RAdam, "lr")
    betas: Floats = auto(optim.RAdam, "betas")
    eps: float = auto(optim.RAdam, "eps")
    weight_decay: float = auto(optim.RAdam, "weight_decay")
    decoupled_weight_decay: bool = auto(optim.RAdam, "decoupled_weight_decay")


@dataclass
class SGDHparams(FusedHparams):
    """Settings of `optim_hparams.optim.SGD`."""

    optimizer_cls = optim.SGD

    lr: float = auto(optim.SGD, "lr")
    momentum: float = auto(optim.SGD, "momentum")
    weight_decay: float = auto(optim.SGD, "weight_decay")
    dampening: float = auto(optim.SGD, "dampening")
    nesterov: bool = auto(optim.SGD, "nesterov")


@dataclass
class DecoupledSGDWHparams(FusedHparams):
    """Settings of `optim_hparams.optim.DecoupledSGDW`."""

    optimizer_cls = optim.DecoupledSGDW

    lr: float = auto(optim.DecoupledSGDW, "lr")
    momentum: float = auto(optim.DecoupledSGDW, "momentum")
    weight_decay: float = auto(optim.DecoupledSGDW, "weight_decay")
    dampening: float = auto(optim.DecoupledSGDW, "dampening")
    nesterov: bool = auto(optim.DecoupledSGDW, "nesterov")


@dataclass
class RMSpropHparams(FusedHparams):
    """Settings of `optim_hparams.optim.RMSprop`."""

    optimizer_cls = optim.RMSprop

    lr: float = auto(optim.RMSprop, "lr")
    alpha: float = auto(optim.RMSprop, "alpha")
    eps: float = auto(optim.RMSprop, "eps")
    momentum: float = auto(optim.RMSprop, "momentum")
    weight_decay: float = auto(optim.RMSprop, "weight_decay")
    centered: bool = auto(optim.RMSprop, "centered")


@dataclass
class RMSpropTFHparams(FusedHparams):
    """Settings of `optim_hparams.optim.RMSpropTF`."""

    optimizer_cls = optim.RMSpropTF

    lr: float = auto(optim.RMSpropTF, "lr")
    alpha: float = auto(optim.RMSpropTF, "alpha")
    eps: float = auto(optim.RMSpropTF, "eps")
    momentum: float = auto(optim.RMSpropTF, "momentum")
    weight_decay: float = auto(optim.RMSpropTF, "weight_decay")
    centered: bool = auto(optim.RMSpropTF, "centered")
    decoupled_decay: bool = auto(optim.RMSpropTF, "decoupled_decay")
    lr_in_momentum: bool = auto(optim.RMSpropTF, "lr_in_momentum")


@dataclass
class LionHparams(FusedHparams):
    """Settings of `optim_hparams.optim.Lion`."""

    optimizer_cls = optim.Lion

    lr: float = auto(optim.Lion, "lr")
    betas: Floats = auto(optim.Lion, "betas")
    weight_decay: float = auto(optim.Lion, "weight_decay")


@dataclass
class DecoupledLionWHparams(FusedHparams):
    """Settings of `optim_hparams.optim.DecoupledLionW`."""

    optimizer_cls = optim.DecoupledLionW

    lr: float = auto(optim.DecoupledLionW, "lr")
    betas: Floats = auto(optim.DecoupledLionW, "betas")
    weight_decay: float = auto(optim.DecoupledLionW, "weight_decay")


@dataclass
class MuonHparams(FusedHparams):
    """Settings of `optim_hparams.optim.Muon`."""

    optimizer_cls = optim.Muon

    lr: float = auto(optim.Muon, "lr")
    weight_decay: float = auto(optim.Muon, "weight_decay")
    momentum: float = auto(optim.Muon, "momentum")
    nesterov: bool = auto(optim.Muon, "nesterov")
    ns_coefficients: Floats = auto(optim.Muon, "ns_coefficients")
    eps: float = auto(optim.Muon, "eps")
    ns_steps: int = auto(optim.Muon, "ns_steps")
    adjust_lr_fn: Optional[str] = auto(optim.Muon, "adjust_lr_fn")
    _: KW_ONLY
    ns_dtype: str = auto(optim.Muon, "ns_dtype")
    iteration: str = auto(optim.Muon, "iteration")
    row_beta: Optional[float] = auto(optim.Muon, "row_beta")
    matrices: Optional[str] = auto(optim.Muon, "matrices")
    split: Optional[Integers] = auto(optim.Muon, "split")


@dataclass
class LambHparams(FusedHparams):
    """Settings of `optim_hparams.optim.Lamb`."""

    optimizer_cls = optim.Lamb
    _may_be_infinite = ("clamp_value",)

    lr: float = auto(optim.Lamb, "lr")
    betas: Floats = auto(optim.Lamb, "betas")
    eps: float = auto(optim.Lamb, "eps")
    weight_decay: float = auto(optim.Lamb, "weight_decay")
    clamp_value: float = auto(optim.Lamb, "clamp_value")
    adam: bool = auto(optim.Lamb, "adam")
    debias: bool = auto(optim.Lamb, "debias")
    _: KW_ONLY
    always_adapt: bool = auto(optim.Lamb, "always_adapt")
    trust_clip: bool = auto(optim.Lamb, "trust_clip")


@dataclass
class LARSHparams(FusedHparams):
    """Settings of `optim_hparams.optim.LARS`."""

    optimizer_cls = optim.LARS

    lr: float = auto(optim.LARS, "lr")
    momentum: float = auto(optim.LARS, "momentum")
    dampening: float = auto(optim.LARS, "dampening")
    weight_decay: float = auto(optim.LARS, "weight_decay")
    nesterov: bool = auto(optim.LARS, "nesterov")
    trust_coefficient: float = auto(optim.LARS, "trust_coefficient")
    eps: float = auto(optim.LARS, "eps")


@dataclass
class AdafactorHparams(FusedHparams):
    """Settings of `optim_hparams.optim.Adafactor`."""

    optimizer_cls = optim.Adafactor

    lr: float = auto(optim.Adafactor, "lr")
    beta2_decay: float = auto(optim.Adafactor, "beta2_decay")
    eps: Optional[Floats] = described(help_for(optim.Adafactor, "eps"), None)
    d: float = auto(optim.Adafactor, "d")
    weight_decay: float = auto(optim.Adafactor, "weight_decay")
    maximize: bool = described(help_for(optim.Adafactor, "maximize"), False)


@dataclass
class AdafactorHFHparams(FusedHparams):
    """Settings of `optim_hparams.optim.AdafactorHF`."""

    optimizer_cls = optim.AdafactorHF

    lr: float = auto(optim.AdafactorHF, "lr")
    eps: Floats = auto(optim.AdafactorHF, "eps")
    clip_threshold: float = auto(optim.AdafactorHF, "clip_threshold")
    decay_rate: float = auto(optim.AdafactorHF, "decay_rate")
    beta1: Optional[float] = auto(optim.AdafactorHF, "beta1")
    weight_decay: float = auto(optim.AdafactorHF, "weight_decay")
    scale_parameter: bool = auto(optim.AdafactorHF, "scale_parameter")


@dataclass
class AdEMAMixHparams(FusedHparams):
    """Settings of `optim_hparams.optim.AdEMAMix`."""

    optimizer_cls = optim.AdEMAMix

    lr: float = auto(optim.AdEMAMix, "lr")
    betas: Floats = auto(optim.AdEMAMix, "betas")
    alpha: float = auto(optim.AdEMAMix, "alpha")
    t_alpha: Optional[int] = auto(optim.AdEMAMix, "t_alpha")
    t_beta3: Optional[int] = auto(optim.AdEMAMix, "t_beta3")
    eps: float = auto(optim.AdEMAMix, "eps")
    weight_decay: float = auto(optim.AdEMAMix, "weight_decay")


@dataclass
class ProdigyHparams(FusedHparams):
    """Settings of `optim_hparams.optim.Prodigy`."""

    optimizer_cls = optim.Prodigy

    lr: float = auto(optim.Prodigy, "lr")
    betas: Floats = auto(optim.Prodigy, "betas")
    beta3: Optional[float] = auto(optim.Prodigy, "beta3")
    eps: float = auto(optim.Prodigy, "eps")
    weight_decay: float = auto(optim.Prodigy, "weight_decay")
    decouple: bool = auto(optim.Prodigy, "decouple")
    use_bias_correction: bool = auto(optim.Prodigy, "use_bias_correction")
    safeguard_warmup: bool = auto(optim.Prodigy, "safeguard_warmup")
    d0: float = auto(optim.Prodigy, "d0")
    d_coef: float = auto(optim.Prodigy, "d_coef")
    growth_rate: float = auto(optim.Prodigy, "growth_rate")
    fsdp_in_use: bool = auto(optim.Prodigy, "fsdp_in_use")
    slice_p: int = auto(optim.Prodigy, "slice_p")


@dataclass
class AdamWScheduleFreeHparams(FusedHparams):
    """Settings of `optim_hparams.optim.AdamWScheduleFree`."""

    optimizer_cls = optim.AdamWScheduleFree

    lr: float = auto(optim.AdamWScheduleFree, "lr")
    betas: Floats = auto(optim.AdamWScheduleFree, "betas")
    eps: float = auto(optim.AdamWScheduleFree, "eps")
    weight_decay: float = auto(optim.AdamWScheduleFree, "weight_decay")
    warmup_steps: int = auto(optim.AdamWScheduleFree, "warmup_steps")
    r: float = auto(optim.AdamWScheduleFree, "r")
    weight_lr_power: float = auto(optim.AdamWScheduleFree, "weight_lr_power")


BUILT_IN: dict[str, type[OptimizerHparams]] = {
    "adam": AdamHparams,
    "adamw": AdamWHparams,
    "decoupled_adamw": DecoupledAdamWHparams,
    "radam": RAdamHparams,
    "sgd": SGDHparams,
    "decoupled_sgdw": DecoupledSGDWHparams,
    "rmsprop": RMSpropHparams,
    "rmsprop_tf": RMSpropTFHparams,
    "lion": LionHparams,
    "decoupled_lionw": DecoupledLionWHparams,
    "muon": MuonHparams,
    "lamb": LambHparams,
    "lars": LARSHparams,
    "adafactor": AdafactorHparams,
    "adafactor_hf": AdafactorHFHparams,
    "ademamix": AdEMAMixHparams,
    "prodigy": ProdigyHparams,
    "adamw_schedule_free": AdamWScheduleFreeHparams,
}
