"""The built-in optimizers' dataclasses. The fields are written out so that editors and type checkers see them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Optional

from ..optim import (
    LARS,
    SGD,
    Adafactor,
    AdafactorHF,
    Adam,
    AdamW,
    AdamWScheduleFree,
    AdEMAMix,
    DecoupledAdamW,
    DecoupledLionW,
    DecoupledSGDW,
    Lamb,
    Lion,
    Muon,
    Prodigy,
    RAdam,
    RMSprop,
    RMSpropTF,
)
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

    optimizer_cls = Adam

    lr: float = auto(Adam, "lr")
    betas: Floats = auto(Adam, "betas")
    eps: float = auto(Adam, "eps")
    weight_decay: float = auto(Adam, "weight_decay")
    amsgrad: bool = auto(Adam, "amsgrad")


@dataclass
class AdamWHparams(FusedHparams):
    """Settings of `optim_hparams.optim.AdamW`."""

    optimizer_cls = AdamW

    lr: float = auto(AdamW, "lr")
    betas: Floats = auto(AdamW, "betas")
    eps: float = auto(AdamW, "eps")
    weight_decay: float = auto(AdamW, "weight_decay")
    amsgrad: bool = auto(AdamW, "amsgrad")


@dataclass
class DecoupledAdamWHparams(FusedHparams):
    """Settings of `optim_hparams.optim.DecoupledAdamW`."""

    optimizer_cls = DecoupledAdamW

    lr: float = auto(DecoupledAdamW, "lr")
    betas: Floats = auto(DecoupledAdamW, "betas")
    eps: float = auto(DecoupledAdamW, "eps")
    weight_decay: float = auto(DecoupledAdamW, "weight_decay")
    amsgrad: bool = auto(DecoupledAdamW, "amsgrad")


@dataclass
class RAdamHparams(FusedHparams):
    """Settings of `optim_hparams.optim.RAdam`."""

    optimizer_cls = RAdam

    lr: float = auto(RAdam, "lr")
    betas: Floats = auto(RAdam, "betas")
    eps: float = auto(RAdam, "eps")
    weight_decay: float = auto(RAdam, "weight_decay")
    decoupled_weight_decay: bool = auto(RAdam, "decoupled_weight_decay")


@dataclass
class SGDHparams(FusedHparams):
    """Settings of `optim_hparams.optim.SGD`."""

    optimizer_cls = SGD

    lr: float = auto(SGD, "lr")
    momentum: float = auto(SGD, "momentum")
    weight_decay: float = auto(SGD, "weight_decay")
    dampening: float = auto(SGD, "dampening")
    nesterov: bool = auto(SGD, "nesterov")


@dataclass
class DecoupledSGDWHparams(FusedHparams):
    """Settings of `optim_hparams.optim.DecoupledSGDW`."""

    optimizer_cls = DecoupledSGDW

    lr: float = auto(DecoupledSGDW, "lr")
    momentum: float = auto(DecoupledSGDW, "momentum")
    weight_decay: float = auto(DecoupledSGDW, "weight_decay")
    dampening: float = auto(DecoupledSGDW, "dampening")
    nesterov: bool = auto(DecoupledSGDW, "nesterov")


@dataclass
class RMSpropHparams(FusedHparams):
    """Settings of `optim_hparams.optim.RMSprop`."""

    optimizer_cls = RMSprop

    lr: float = auto(RMSprop, "lr")
    alpha: float = auto(RMSprop, "alpha")
    eps: float = auto(RMSprop, "eps")
    momentum: float = auto(RMSprop, "momentum")
    weight_decay: float = auto(RMSprop, "weight_decay")
    centered: bool = auto(RMSprop, "centered")


@dataclass
class RMSpropTFHparams(FusedHparams):
    """Settings of `optim_hparams.optim.RMSpropTF`."""

    optimizer_cls = RMSpropTF

    lr: float = auto(RMSpropTF, "lr")
    alpha: float = auto(RMSpropTF, "alpha")
    eps: float = auto(RMSpropTF, "eps")
    momentum: float = auto(RMSpropTF, "momentum")
    weight_decay: float = auto(RMSpropTF, "weight_decay")
    centered: bool = auto(RMSpropTF, "centered")
    decoupled_decay: bool = auto(RMSpropTF, "decoupled_decay")
    lr_in_momentum: bool = auto(RMSpropTF, "lr_in_momentum")


@dataclass
class LionHparams(FusedHparams):
    """Settings of `optim_hparams.optim.Lion`."""

    optimizer_cls = Lion

    lr: float = auto(Lion, "lr")
    betas: Floats = auto(Lion, "betas")
    weight_decay: float = auto(Lion, "weight_decay")


@dataclass
class DecoupledLionWHparams(FusedHparams):
    """Settings of `optim_hparams.optim.DecoupledLionW`."""

    optimizer_cls = DecoupledLionW

    lr: float = auto(DecoupledLionW, "lr")
    betas: Floats = auto(DecoupledLionW, "betas")
    weight_decay: float = auto(DecoupledLionW, "weight_decay")


@dataclass
class MuonHparams(FusedHparams):
    """Settings of `optim_hparams.optim.Muon`."""

    optimizer_cls = Muon

    lr: float = auto(Muon, "lr")
    weight_decay: float = auto(Muon, "weight_decay")
    momentum: float = auto(Muon, "momentum")
    nesterov: bool = auto(Muon, "nesterov")
    ns_coefficients: Floats = auto(Muon, "ns_coefficients")
    eps: float = auto(Muon, "eps")
    ns_steps: int = auto(Muon, "ns_steps")
    adjust_lr_fn: Optional[str] = auto(Muon, "adjust_lr_fn")
    _: KW_ONLY
    ns_dtype: str = auto(Muon, "ns_dtype")
    iteration: str = auto(Muon, "iteration")
    row_beta: Optional[float] = auto(Muon, "row_beta")
    matrices: Optional[str] = auto(Muon, "matrices")
    split: Optional[Integers] = auto(Muon, "split")


@dataclass
class LambHparams(FusedHparams):
    """Settings of `optim_hparams.optim.Lamb`."""

    optimizer_cls = Lamb
    _may_be_infinite = ("clamp_value",)

    lr: float = auto(Lamb, "lr")
    betas: Floats = auto(Lamb, "betas")
    eps: float = auto(Lamb, "eps")
    weight_decay: float = auto(Lamb, "weight_decay")
    clamp_value: float = auto(Lamb, "clamp_value")
    adam: bool = auto(Lamb, "adam")
    debias: bool = auto(Lamb, "debias")
    _: KW_ONLY
    always_adapt: bool = auto(Lamb, "always_adapt")
    trust_clip: bool = auto(Lamb, "trust_clip")


@dataclass
class LARSHparams(FusedHparams):
    """Settings of `optim_hparams.optim.LARS`."""

    optimizer_cls = LARS

    lr: float = auto(LARS, "lr")
    momentum: float = auto(LARS, "momentum")
    dampening: float = auto(LARS, "dampening")
    weight_decay: float = auto(LARS, "weight_decay")
    nesterov: bool = auto(LARS, "nesterov")
    trust_coefficient: float = auto(LARS, "trust_coefficient")
    eps: float = auto(LARS, "eps")


@dataclass
class AdafactorHparams(FusedHparams):
    """Settings of `optim_hparams.optim.Adafactor`."""

    optimizer_cls = Adafactor

    lr: float = auto(Adafactor, "lr")
    beta2_decay: float = auto(Adafactor, "beta2_decay")
    eps: Optional[Floats] = described(help_for(Adafactor, "eps"), None)
    d: float = auto(Adafactor, "d")
    weight_decay: float = auto(Adafactor, "weight_decay")
    maximize: bool = described(help_for(Adafactor, "maximize"), False)


@dataclass
class AdafactorHFHparams(FusedHparams):
    """Settings of `optim_hparams.optim.AdafactorHF`."""

    optimizer_cls = AdafactorHF

    lr: float = auto(AdafactorHF, "lr")
    eps: Floats = auto(AdafactorHF, "eps")
    clip_threshold: float = auto(AdafactorHF, "clip_threshold")
    decay_rate: float = auto(AdafactorHF, "decay_rate")
    beta1: Optional[float] = auto(AdafactorHF, "beta1")
    weight_decay: float = auto(AdafactorHF, "weight_decay")
    scale_parameter: bool = auto(AdafactorHF, "scale_parameter")


@dataclass
class AdEMAMixHparams(FusedHparams):
    """Settings of `optim_hparams.optim.AdEMAMix`."""

    optimizer_cls = AdEMAMix

    lr: float = auto(AdEMAMix, "lr")
    betas: Floats = auto(AdEMAMix, "betas")
    alpha: float = auto(AdEMAMix, "alpha")
    t_alpha: Optional[int] = auto(AdEMAMix, "t_alpha")
    t_beta3: Optional[int] = auto(AdEMAMix, "t_beta3")
    eps: float = auto(AdEMAMix, "eps")
    weight_decay: float = auto(AdEMAMix, "weight_decay")


@dataclass
class ProdigyHparams(FusedHparams):
    """Settings of `optim_hparams.optim.Prodigy`."""

    optimizer_cls = Prodigy

    lr: float = auto(Prodigy, "lr")
    betas: Floats = auto(Prodigy, "betas")
    beta3: Optional[float] = auto(Prodigy, "beta3")
    eps: float = auto(Prodigy, "eps")
    weight_decay: float = auto(Prodigy, "weight_decay")
    decouple: bool = auto(Prodigy, "decouple")
    use_bias_correction: bool = auto(Prodigy, "use_bias_correction")
    safeguard_warmup: bool = auto(Prodigy, "safeguard_warmup")
    d0: float = auto(Prodigy, "d0")
    d_coef: float = auto(Prodigy, "d_coef")
    growth_rate: float = auto(Prodigy, "growth_rate")
    fsdp_in_use: bool = auto(Prodigy, "fsdp_in_use")
    slice_p: int = auto(Prodigy, "slice_p")


@dataclass
class AdamWScheduleFreeHparams(FusedHparams):
    """Settings of `optim_hparams.optim.AdamWScheduleFree`."""

    optimizer_cls = AdamWScheduleFree

    lr: float = auto(AdamWScheduleFree, "lr")
    betas: Floats = auto(AdamWScheduleFree, "betas")
    eps: float = auto(AdamWScheduleFree, "eps")
    weight_decay: float = auto(AdamWScheduleFree, "weight_decay")
    warmup_steps: int = auto(AdamWScheduleFree, "warmup_steps")
    r: float = auto(AdamWScheduleFree, "r")
    weight_lr_power: float = auto(AdamWScheduleFree, "weight_lr_power")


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
