"""Adam and its relatives. The equations are in docs/optimizers.md."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..rules.adam import ADAM
from ..rules.radam import RADAM
from .decay import DECOUPLED, L2, SCALED
from .fused import FusedOptimizer
from .options import TorchOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _style_by_switch(group: Mapping[str, Any]) -> str:
    return SCALED if group.get("decoupled_weight_decay") else L2


class Adam(FusedOptimizer, torch.optim.Adam):
    """Adam, with L2 weight decay.

    Args:
        params: Tensors, named tensors or group dicts.
        lr: Learning rate.
        betas: Decay rates of the averages of the gradient and of its square.
        eps: Added to the root of the square average.
        weight_decay: L2 penalty: this times the weight is added to the gradient.
        amsgrad: Divide by the largest square average so far.
        decoupled_weight_decay: Decay as AdamW does.
    """

    rule = ADAM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(
            params, {**defaults, "amsgrad": amsgrad, "decoupled_weight_decay": decoupled_weight_decay}, **options
        )

    @classmethod
    def decay_style_of(cls, group: Mapping[str, Any]) -> str:
        return _style_by_switch(group)


class AdamW(FusedOptimizer, torch.optim.AdamW):
    """Adam with weight decay scaled by lr (Loshchilov and Hutter, 2019), as in torch.

    Args:
        params: Tensors, named tensors or group dicts.
        lr: Learning rate.
        betas: Decay rates of the averages of the gradient and of its square.
        eps: Added to the root of the square average.
        weight_decay: Each step multiplies the weights by 1 - lr * weight_decay.
        amsgrad: Divide by the largest square average so far.
    """

    rule = ADAM
    decay_style = SCALED

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "amsgrad": amsgrad}, **options)


class DecoupledAdamW(FusedOptimizer, torch.optim.AdamW):
    """Adam with weight decay that follows the schedule but not the base lr, as in Composer.

    Args:
        params: Tensors, named tensors or group dicts.
        lr: Learning rate.
        betas: Decay rates of the averages of the gradient and of its square.
        eps: Added to the root of the square average.
        weight_decay: Each step at the base lr multiplies the weights by 1 - weight_decay.
        amsgrad: Divide by the largest square average so far.
    """

    rule = ADAM
    decay_style = DECOUPLED

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 1e-5,
        amsgrad: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "amsgrad": amsgrad}, **options)


class RAdam(FusedOptimizer, torch.optim.RAdam):
    """Rectified Adam. Unlike torch's, its decay is scaled by lr by default, as in torch-optimizer.

    Args:
        params: Tensors, named tensors or group dicts.
        lr: Learning rate.
        betas: Decay rates of the averages of the gradient and of its square.
        eps: Added to the root of the square average.
        weight_decay: Each step multiplies the weights by 1 - lr * weight_decay.
        decoupled_weight_decay: If false, weight_decay is an L2 penalty instead.
    """

    rule = RADAM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = True,
        **options: Unpack[TorchOptions],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "decoupled_weight_decay": decoupled_weight_decay}, **options)

    @classmethod
    def decay_style_of(cls, group: Mapping[str, Any]) -> str:
        return _style_by_switch(group)
