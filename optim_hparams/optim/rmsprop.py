"""RMSprop (Tieleman and Hinton, 2012), as torch and as TensorFlow 1 define it.

    v = alpha v + (1 - alpha) g²
    b = momentum b + g / (√v + eps)

It subtracts `lr b`. The centered form (Graves, 2013, arXiv:1308.0850) also averages `a = alpha a + (1 - alpha) g`, and
takes `max(v - a², 0)` for `v`.

In TensorFlow's, `v` starts at 1 and the divisor is `√(v + eps)`. With `lr_in_momentum`, lr multiplies what enters `b`
instead of what leaves it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from .._numbers import NOT_NEGATIVE, SHARE
from ..compiler.decay import L2, SCALED
from ..rules import Rule, Value, maximum, sqrt
from ..rules.rule import Coefficients, Group
from .fused import FusedOptimizer
from .options import Options, TorchOptions
from .sgd import momentum_coefficients, with_momentum


def _coefficients(group: Group, step: int) -> Coefficients:
    return {
        "lr": group["lr"],
        "alpha": group["alpha"],
        "eps": group["eps"],
        **momentum_coefficients(group),
        "centered": bool(group["centered"]),
    }


def _tf_coefficients(group: Group, step: int) -> Coefficients:
    return {**_coefficients(group, step), "lr_in_momentum": bool(group["lr_in_momentum"])}


def _variance(grad: Value, state: Any, c: Any) -> Value:
    state.square_avg = c.alpha * state.square_avg + (1 - c.alpha) * grad * grad
    if not c.centered:
        return state.square_avg
    state.grad_avg = c.alpha * state.grad_avg + (1 - c.alpha) * grad
    # Rounding can take the difference below 0, where the root would be NaN.
    return maximum(state.square_avg - state.grad_avg * state.grad_avg, 0.0)


def _direction(param: Value, grad: Value, state: Any, c: Any) -> Value:
    return c.lr * with_momentum(grad / (sqrt(_variance(grad, state, c)) + c.eps), state, c)


def _tf_direction(param: Value, grad: Value, state: Any, c: Any) -> Value:
    step = grad / sqrt(_variance(grad, state, c) + c.eps)
    return with_momentum(c.lr * step, state, c) if c.lr_in_momentum else c.lr * with_momentum(step, state, c)


_STATES = {"square_avg": 0.0, "momentum_buffer": 0.0, "grad_avg": 0.0}


class _RMSpropBase(FusedOptimizer, torch.optim.RMSprop):
    _ranges: ClassVar = {"alpha": SHARE, "momentum": NOT_NEGATIVE}
    _needs_more_than_8_bits: ClassVar = {"centered": "it divides by the difference of two nearly equal averages"}


class RMSprop(_RMSpropBase):
    """RMSprop, with L2 weight decay.

    Args:
        params: Tensors, named tensors or group dicts.
        lr: Learning rate.
        alpha: Decay rate of the average of the squared gradient.
        eps: Added to the root of the square average.
        weight_decay: L2 penalty: this times the weight is added to the gradient.
        momentum: Share of the momentum buffer that each step keeps.
        centered: Divide by the gradient's standard deviation instead of its root mean square.
        **options: Any of `Options`, such as `clip=1.0` to clip the gradients, or `state_dtype="8bit"` to save memory.

    Example:
        >>> optimizer = RMSprop(model.named_parameters(), lr=1e-3, momentum=0.9)
    """

    rule = Rule("rmsprop", _STATES, _coefficients, direction=_direction)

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


class RMSpropTF(_RMSpropBase):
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
        **options: Any of `Options`, such as `clip=1.0` to clip the gradients, or `state_dtype="8bit"` to save memory.

    Example:
        >>> optimizer = RMSpropTF(model.named_parameters(), lr=0.016, momentum=0.9, eps=1e-3, ema_decay=0.9999)
    """

    rule = Rule("rmsprop_tf", {**_STATES, "square_avg": 1.0}, _tf_coefficients, direction=_tf_direction)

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
