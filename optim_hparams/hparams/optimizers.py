"""The built-in optimizers' dataclasses. The fields are written out so that editors and type checkers see them."""

from dataclasses import dataclass

from ..optim import SGD, Adam, AdamW, DecoupledAdamW, DecoupledLionW, DecoupledSGDW, Lion, RAdam, RMSprop, RMSpropTF
from .optimizer import OptimizerHparams
from .signature import auto


@dataclass
class AdamHparams(OptimizerHparams):
    """Settings of `optim_hparams.optim.Adam`."""

    optimizer_cls = Adam

    lr: float = auto(Adam, "lr")
    betas: list[float] = auto(Adam, "betas")
    eps: float = auto(Adam, "eps")
    weight_decay: float = auto(Adam, "weight_decay")
    amsgrad: bool = auto(Adam, "amsgrad")


@dataclass
class AdamWHparams(OptimizerHparams):
    """Settings of `optim_hparams.optim.AdamW`."""

    optimizer_cls = AdamW

    lr: float = auto(AdamW, "lr")
    betas: list[float] = auto(AdamW, "betas")
    eps: float = auto(AdamW, "eps")
    weight_decay: float = auto(AdamW, "weight_decay")
    amsgrad: bool = auto(AdamW, "amsgrad")


@dataclass
class DecoupledAdamWHparams(OptimizerHparams):
    """Settings of `optim_hparams.optim.DecoupledAdamW`."""

    optimizer_cls = DecoupledAdamW

    lr: float = auto(DecoupledAdamW, "lr")
    betas: list[float] = auto(DecoupledAdamW, "betas")
    eps: float = auto(DecoupledAdamW, "eps")
    weight_decay: float = auto(DecoupledAdamW, "weight_decay")
    amsgrad: bool = auto(DecoupledAdamW, "amsgrad")


@dataclass
class RAdamHparams(OptimizerHparams):
    """Settings of `optim_hparams.optim.RAdam`."""

    optimizer_cls = RAdam

    lr: float = auto(RAdam, "lr")
    betas: list[float] = auto(RAdam, "betas")
    eps: float = auto(RAdam, "eps")
    weight_decay: float = auto(RAdam, "weight_decay")
    decoupled_weight_decay: bool = auto(RAdam, "decoupled_weight_decay")


@dataclass
class SGDHparams(OptimizerHparams):
    """Settings of `optim_hparams.optim.SGD`."""

    optimizer_cls = SGD

    lr: float = auto(SGD, "lr")
    momentum: float = auto(SGD, "momentum")
    weight_decay: float = auto(SGD, "weight_decay")
    dampening: float = auto(SGD, "dampening")
    nesterov: bool = auto(SGD, "nesterov")


@dataclass
class DecoupledSGDWHparams(OptimizerHparams):
    """Settings of `optim_hparams.optim.DecoupledSGDW`."""

    optimizer_cls = DecoupledSGDW

    lr: float = auto(DecoupledSGDW, "lr")
    momentum: float = auto(DecoupledSGDW, "momentum")
    weight_decay: float = auto(DecoupledSGDW, "weight_decay")
    dampening: float = auto(DecoupledSGDW, "dampening")
    nesterov: bool = auto(DecoupledSGDW, "nesterov")


@dataclass
class RMSpropHparams(OptimizerHparams):
    """Settings of `optim_hparams.optim.RMSprop`."""

    optimizer_cls = RMSprop

    lr: float = auto(RMSprop, "lr")
    alpha: float = auto(RMSprop, "alpha")
    eps: float = auto(RMSprop, "eps")
    momentum: float = auto(RMSprop, "momentum")
    weight_decay: float = auto(RMSprop, "weight_decay")
    centered: bool = auto(RMSprop, "centered")


@dataclass
class RMSpropTFHparams(OptimizerHparams):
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
class LionHparams(OptimizerHparams):
    """Settings of `optim_hparams.optim.Lion`."""

    optimizer_cls = Lion

    lr: float = auto(Lion, "lr")
    betas: list[float] = auto(Lion, "betas")
    weight_decay: float = auto(Lion, "weight_decay")


@dataclass
class DecoupledLionWHparams(OptimizerHparams):
    """Settings of `optim_hparams.optim.DecoupledLionW`."""

    optimizer_cls = DecoupledLionW

    lr: float = auto(DecoupledLionW, "lr")
    betas: list[float] = auto(DecoupledLionW, "betas")
    weight_decay: float = auto(DecoupledLionW, "weight_decay")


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
}
