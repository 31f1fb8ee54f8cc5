"""Lion, built from nothing but the public way to write a rule."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..rules.lion import LION
from .fused import FusedOptimizer
from .options import TorchOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Lion(FusedOptimizer):
    """Lion, with weight decay scaled by lr.

    Args:
        params: Tensors, named tensors or group dicts.
        lr: Learning rate: how far every element moves.
        betas: Weight of the momentum in the step's direction, and the momentum's decay rate.
        weight_decay: Each step multiplies the weights by 1 - lr * weight_decay.
    """

    rule = LION
    decay_style = "scaled"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **options: Unpack[TorchOptions],
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, **options)


class DecoupledLionW(Lion):
    """Lion with weight decay that follows the schedule but not the base lr, as in llm-foundry.

    Args:
        weight_decay: Each step at the base lr multiplies the weights by 1 - weight_decay.
    """

    decay_style = "decoupled"
