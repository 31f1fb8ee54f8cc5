"""AdEMAMix (Pagliardini et al., 2024, arXiv:2409.03137): Adam with a second, much slower average of the gradient.

    s = β3 s + (1 - β3) g

With Adam's `m̂` and `v̂`, it subtracts `lr (m̂ + alpha s) / (√v̂ + eps)`. Over `t_alpha` steps, alpha rises from 0. Over
`t_beta3` steps, the half-life of `s` rises in a straight line from that of β1 to that of β3.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from .._errors import ConfigError
from .._numbers import NOT_NEGATIVE, Range
from ..compiler.decay import SCALED
from ..rules import Rule, Value, sqrt
from ..rules.rule import Coefficients, Group
from .adam import MOMENTS, update_moments
from .fused import FusedOptimizer
from .options import TorchOptions


def _coefficients(group: Group, step: int) -> Coefficients:
    beta1, beta2, beta3 = group["betas"]
    if group["t_beta3"] and (progress := step / group["t_beta3"]) < 1:
        beta3 = min(beta3, math.exp(1 / ((1 - progress) / math.log(beta1) + progress / math.log(beta3))))
    root = math.sqrt(1 - beta2**step)
    return {
        "beta1": beta1,
        "beta2": beta2,
        "beta3": beta3,
        "eps": group["eps"] * root,
        "fast": group["lr"] * root / (1 - beta1**step),
        "slow": group["lr"] * root * group["alpha"] * min(1.0, step / (group["t_alpha"] or 1)),
    }


def _direction(param: Value, grad: Value, state: Any, c: Any) -> Value:
    update_moments(grad, state, c)
    state.slow_avg = c.beta3 * state.slow_avg + (1 - c.beta3) * grad
    return (c.fast * state.exp_avg + c.slow * state.slow_avg) / (sqrt(state.exp_avg_sq) + c.eps)


class AdEMAMix(FusedOptimizer):
    """AdEMAMix, with weight decay scaled by lr.

    Args:
        params: Tensors, named tensors or group dicts.
        lr: Learning rate.
        betas: Decay rates of the averages of the gradient, of its square, and of the gradient again, slowly.
        alpha: Weight of the slow average.
        t_alpha: If set, the number of steps over which alpha rises from 0.
        t_beta3: If set, the number of steps over which the slow average becomes slow.
        eps: Added to the root of the square average.
        weight_decay: Each step multiplies the weights by 1 - lr * weight_decay.
        **options: Any of `Options`, such as `clip=1.0` to clip the gradients, or `state_dtype="8bit"` to save memory.

    Example:
        >>> optimizer = AdEMAMix(model.named_parameters(), lr=1e-3, t_alpha=10_000, t_beta3=10_000)
    """

    rule = Rule("ademamix", {**MOMENTS, "slow_avg": 0.0}, _coefficients, direction=_direction)
    decay_style = SCALED
    _ranges: ClassVar = {"alpha": NOT_NEGATIVE, "t_alpha": Range(1, optional=True), "t_beta3": Range(1, optional=True)}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **options: Unpack[TorchOptions],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "alpha": alpha, "t_alpha": t_alpha, "t_beta3": t_beta3}
        super().__init__(params, {**defaults, "eps": eps, "weight_decay": weight_decay}, **options)

    @classmethod
    def _validate(cls, group: Mapping[str, Any]) -> dict[str, Any]:
        settings = super()._validate(group)
        if settings["t_beta3"] and 0 in settings["betas"][::2]:
            raise ConfigError(
                "it moves between the half-lives of the first and last beta, so neither can be 0", ["t_beta3"]
            )
        return settings
