"""Lion (Chen et al., 2023, arXiv:2302.06675), which moves every element by exactly lr.

It subtracts `lr sign(β1 m + (1 - β1) g)`, and then sets `m = β2 m + (1 - β2) g`.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from ..rules import Rule, Value, sign
from ..rules.rule import Coefficients, Group
from .fused import FusedOptimizer
from .options import TorchOptions


def _coefficients(group: Group, step: int) -> Coefficients:
    return {"lr": group["lr"], "beta1": group["betas"][0], "beta2": group["betas"][1]}


def _direction(param: Value, grad: Value, state: Any, c: Any) -> Value:
    heading = sign(c.beta1 * state.exp_avg + (1 - c.beta1) * grad)
    state.exp_avg = c.beta2 * state.exp_avg + (1 - c.beta2) * grad
    return c.lr * heading


class Lion(FusedOptimizer):
    """Lion, with weight decay scaled by lr.

    Args:
        params: Tensors, named tensors or group dicts.
        lr: Learning rate: how far every element moves.
        betas: Weight of the momentum in the step's direction, and the momentum's decay rate.
        weight_decay: Each step multiplies the weights by 1 - lr * weight_decay.
        **options: Any of `Options`, such as `clip=1.0` to clip the gradients, or `state_dtype="8bit"` to save memory.

    Example:
        >>> optimizer = Lion(model.named_parameters(), lr=1e-4, weight_decay=0.5, state_dtype="bf16")
    """

    rule = Rule("lion", {"exp_avg": 0.0}, _coefficients, direction=_direction)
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
        **options: Any of `Options`, such as `clip=1.0` to clip the gradients, or `state_dtype="8bit"` to save memory.

    Example:
        >>> optimizer = DecoupledLionW(model.named_parameters(), lr=1e-4, weight_decay=1e-5)
    """

    decay_style = "decoupled"
