"""RMSprop, as torch and as TensorFlow 1 define it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..rules.rmsprop import RMSPROP
from ..rules.rmsprop_tf import RMSPROP_TF
from .decay import L2, SCALED
from .fused import FusedOptimizer
from .options import Options, TorchOptions
from .settings import UNBOUNDED

if TYPE_CHECKING:
    from typing_extensions import Unpack

_LIMITS = {"alpha": 1.0, "momentum": UNBOUNDED}


class RMSprop(FusedOptimizer, torch.optim.RMSprop):
    """RMSprop, with L2 weight decay.

    Args:
        params: Tensors, named tensors or group dicts.
        lr: Learning rate.
        alpha: Decay rate of the average of the squared gradient.
        eps: Added to the root of the square average.
        weight_decay: L2 penalty: this times the weight is added to the gradient.
        momentum: Share of the momentum buffer that each step keeps.
        centered: Divide by the gradient's standard deviation instead of its root mean square.
    """

    rule = RMSPROP
    _limits: ClassVar = _LIMITS

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(
            params,
            {**defaults, "centered": centered},
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            **options,
        )


class RMSpropTF(FusedOptimizer, torch.optim.RMSprop):
    """RMSprop as in TensorFlow 1 and timm: the square average starts at 1, and eps goes under the root.

    Args:
        params: Tensors, named tensors or group dicts.
        lr: Learning rate.
        alpha: Decay rate of the average of the squared gradient.
        eps: Added to the square average, under the root.
        weight_decay: L2 penalty, unless decoupled_decay is set.
        momentum: Share of the momentum buffer that each step keeps.
        centered: Divide by the gradient's standard deviation instead of its root mean square.
        decoupled_decay: Each step multiplies the weights by 1 - lr * weight_decay instead.
        lr_in_momentum: The buffer accumulates steps already multiplied by lr.
    """

    rule = RMSPROP_TF
    _limits: ClassVar = _LIMITS

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.9,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        decoupled_decay: bool = False,
        lr_in_momentum: bool = True,
        **options: Unpack[TorchOptions],
    ) -> None:
        defaults = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
        switches = {"centered": centered, "decoupled_decay": decoupled_decay, "lr_in_momentum": lr_in_momentum}
        super().__init__(params, {**defaults, **switches}, **options)

    @classmethod
    def decay_style_of(cls, group: Mapping[str, Any]) -> str:
        return SCALED if group.get("decoupled_decay") else L2
