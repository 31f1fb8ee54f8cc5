"""Stochastic gradient descent, with heavy-ball or Nesterov momentum (Sutskever et al., 2013).

    b = momentum b + (1 - dampening) g        at the first step, b = g

It subtracts `lr b`; with Nesterov momentum `lr (g + momentum b)`; and without momentum `lr g`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from .._errors import ConfigError
from .._numbers import NOT_NEGATIVE, SHARE
from ..compiler.decay import DECOUPLED
from ..rules import Rule, Value, where
from ..rules.rule import Coefficients, Group
from ..schedules.fields import UNSCHEDULED
from .fused import FusedOptimizer
from .options import TorchOptions


def momentum_coefficients(group: Group) -> Coefficients:
    """A schedule may take the momentum to or from 0, which must not need another kernel."""
    is_on = group["momentum"] != 0
    has_buffer = is_on or "momentum" in group.get(UNSCHEDULED, ())
    return {"momentum": group["momentum"], "has_momentum": has_buffer, "momentum_is_on": float(is_on)}


def with_momentum(step: Value, state: Any, c: Any, share: Value | float = 1.0) -> Value:
    """The new buffer. As in torch, the buffer rests while the momentum is 0, and `step` passes as it is."""
    if not c.has_momentum:
        return step
    new = c.momentum * state.momentum_buffer + share * step
    state.momentum_buffer = where(c.momentum_is_on, new, state.momentum_buffer)
    return where(c.momentum_is_on, new, step)


def coefficients(group: Group, step: int) -> Coefficients:
    share = 1.0 if step == 1 else 1 - group["dampening"]
    return {"lr": group["lr"], "share": share, "nesterov": bool(group["nesterov"]), **momentum_coefficients(group)}


def direction(param: Value, grad: Value, state: Any, c: Any) -> Value:
    buffer = with_momentum(grad, state, c, c.share)
    return c.lr * (grad + c.momentum * buffer if c.nesterov else buffer)


class WithMomentum(FusedOptimizer):
    """The settings that SGD and LARS share."""

    _ranges: ClassVar = {"momentum": NOT_NEGATIVE, "dampening": SHARE}

    @classmethod
    def _validate(cls, group: Mapping[str, Any]) -> dict[str, Any]:
        settings = super()._validate(group)
        if settings["nesterov"] and (settings["momentum"] == 0 or settings["dampening"] != 0):
            raise ConfigError("Nesterov momentum needs a momentum above 0 and no dampening", ["nesterov"])
        return settings


class _SGDBase(WithMomentum, torch.optim.SGD):
    rule = Rule("sgd", {"momentum_buffer": 0.0}, coefficients, direction=direction)
    _takes_sparse_gradients = True
    _is_adaptive = False


class SGD(_SGDBase):
    """Stochastic gradient descent, with L2 weight decay.

    Args:
        params: Tensors, named tensors or group dicts.
        lr: Learning rate.
        momentum: Share of the momentum buffer that each step keeps.
        dampening: Share of the gradient that is kept out of the buffer.
        weight_decay: L2 penalty: this times the weight is added to the gradient.
        nesterov: Use Nesterov momentum.
        **options: Any of `Options`, such as `clip=1.0` to clip the gradients, or `state_dtype="8bit"` to save memory.

    Example:
        >>> optimizer = SGD(model.named_parameters(), lr=0.1, momentum=0.9, nesterov=True)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "nesterov": nesterov}, **options)


class DecoupledSGDW(_SGDBase):
    """SGD with weight decay that follows the schedule but not the base lr, as in Composer.

    Args:
        params: Tensors, named tensors or group dicts.
        lr: Learning rate.
        momentum: Share of the momentum buffer that each step keeps.
        dampening: Share of the gradient that is kept out of the buffer.
        weight_decay: Each step at the base lr multiplies the weights by 1 - weight_decay.
        nesterov: Use Nesterov momentum.
        **options: Any of `Options`, such as `clip=1.0` to clip the gradients, or `state_dtype="8bit"` to save memory.

    Example:
        >>> optimizer = DecoupledSGDW(model.named_parameters(), lr=0.1, momentum=0.9, weight_decay=5e-5)
    """

    decay_style = DECOUPLED

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "nesterov": nesterov}, **options)
