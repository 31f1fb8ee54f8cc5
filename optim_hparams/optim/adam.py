"""Adam and its relatives.

With `g` the gradient and `t` the step, all of them keep two moving averages:

    m = β1 m + (1 - β1) g            m̂ = m / (1 - β1^t)
    v = β2 v + (1 - β2) g²           v̂ = v / (1 - β2^t)

Adam (Kingma and Ba, 2015, arXiv:1412.6980) subtracts `lr m̂ / (√v̂ + eps)`. AMSGrad (Reddi et al., 2018,
arXiv:1904.09237) takes the largest `v` so far. AdamW (Loshchilov and Hutter, 2019, arXiv:1711.05101) differs only in
how it decays the weights.

RAdam (Liu et al., 2020, arXiv:1908.03265) uses `v` only once enough samples bound its variance:

    n∞ = 2 / (1 - β2) - 1            n = n∞ - 2t β2^t / (1 - β2^t)
    r² = (n - 4)(n - 2) n∞ / ((n∞ - 4)(n∞ - 2) n)

It subtracts `lr m̂` while `n ≤ 5`, and `lr r m̂ √(1 - β2^t) / (√v + eps)` from then on.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from ..compiler.decay import DECOUPLED, L2, SCALED
from ..rules import Rule, State, Value, maximum, sqrt, where
from ..rules.rule import Coefficients, Group
from .fused import FusedOptimizer
from .options import TorchOptions


def update_moments(grad: Value, state: Any, c: Any) -> None:
    state.exp_avg = c.beta1 * state.exp_avg + (1 - c.beta1) * grad
    state.exp_avg_sq = c.beta2 * state.exp_avg_sq + (1 - c.beta2) * grad * grad


def _adam_coefficients(group: Group, step: int) -> Coefficients:
    beta1, beta2 = group["betas"]
    # The second moment's bias correction moves into the step size and eps, which saves a multiplication.
    correction = math.sqrt(1 - beta2**step)
    return {
        "beta1": beta1,
        "beta2": beta2,
        "eps": group["eps"] * correction,
        "step_size": group["lr"] * correction / (1 - beta1**step),
        "amsgrad": bool(group["amsgrad"]),
    }


def _adam_direction(param: Value, grad: Value, state: Any, c: Any) -> Value:
    update_moments(grad, state, c)
    square = state.exp_avg_sq
    if c.amsgrad:
        square = state.max_exp_avg_sq = maximum(state.max_exp_avg_sq, square)
    return c.step_size * state.exp_avg / (sqrt(square) + c.eps)


def _radam_coefficients(group: Group, step: int) -> Coefficients:
    beta1, beta2 = group["betas"]
    correction = 1 - beta2**step
    limit = 2 / (1 - beta2) - 1
    samples = limit - 2 * step * beta2**step / correction
    step_size = group["lr"] / (1 - beta1**step)
    rectified = samples > 5
    if rectified:
        variance = (samples - 4) * (samples - 2) * limit / ((limit - 4) * (limit - 2) * samples)
        step_size *= math.sqrt(variance * correction)
    # A number rather than a switch, so that both phases share one kernel.
    return {"beta1": beta1, "beta2": beta2, "eps": group["eps"], "step_size": step_size, "rectified": float(rectified)}


def _radam_direction(param: Value, grad: Value, state: Any, c: Any) -> Value:
    update_moments(grad, state, c)
    return c.step_size * where(c.rectified, state.exp_avg / (sqrt(state.exp_avg_sq) + c.eps), state.exp_avg)


MOMENTS = {"exp_avg": 0.0, "exp_avg_sq": 0.0}
# A maximum would keep the largest rounding error that 8 bits have ever given the squares.
_WITH_MAXIMUM: dict[str, float | State] = {
    "exp_avg": 0.0,
    "exp_avg_sq": State(bf16_with="amsgrad"),
    "max_exp_avg_sq": 0.0,
}
ADAM = Rule("adam", _WITH_MAXIMUM, _adam_coefficients, direction=_adam_direction)
RADAM = Rule("radam", MOMENTS, _radam_coefficients, direction=_radam_direction)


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
        **options: Any of `Options`, such as `clip=1.0` to clip the gradients, or `state_dtype="8bit"` to save memory.

    Example:
        >>> optimizer = Adam(model.named_parameters(), lr=1e-3, clip=1.0)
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
    """Adam with weight decay scaled by lr (Loshchilov and Hutter, 2019). It is a subclass of `torch.optim.AdamW`.

    One kernel steps all tensors, and can also clip the gradients, hold the state in 8 bits and average the weights.

    Args:
        params: Tensors, named tensors or group dicts.
        lr: Learning rate.
        betas: Decay rates of the averages of the gradient and of its square.
        eps: Added to the root of the square average.
        weight_decay: Each step multiplies the weights by 1 - lr * weight_decay.
        amsgrad: Divide by the largest square average so far.
        **options: Any of `Options`, such as `clip=1.0` to clip the gradients, or `state_dtype="8bit"` to save memory.

    Example:
        >>> optimizer = AdamW(model.named_parameters(), lr=3e-4, weight_decay=0.1, clip=1.0, state_dtype="8bit")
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
        # Code that is written for torch's AdamW may look for the last key.
        super().__init__(params, {**defaults, "amsgrad": amsgrad, "decoupled_weight_decay": True}, **options)


class DecoupledAdamW(FusedOptimizer, torch.optim.AdamW):
    """Adam with weight decay that follows the schedule but not the base lr, as in Composer.

    Args:
        params: Tensors, named tensors or group dicts.
        lr: Learning rate.
        betas: Decay rates of the averages of the gradient and of its square.
        eps: Added to the root of the square average.
        weight_decay: Each step at the base lr multiplies the weights by 1 - weight_decay.
        amsgrad: Divide by the largest square average so far.
        **options: Any of `Options`, such as `clip=1.0` to clip the gradients, or `state_dtype="8bit"` to save memory.

    Example:
        >>> optimizer = DecoupledAdamW(model.named_parameters(), lr=3e-4, weight_decay=1e-5, clip=1.0)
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
        **options: Any of `Options`, such as `clip=1.0` to clip the gradients, or `state_dtype="8bit"` to save memory.

    Example:
        >>> optimizer = RAdam(model.named_parameters(), lr=1e-3, clip=1.0)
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
