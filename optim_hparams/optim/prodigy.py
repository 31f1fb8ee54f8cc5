"""Prodigy (Mishchenko and Defazio, 2023, arXiv:2306.06101), which finds its own learning rate `d`.

It is Adam on `d g`, with the step size `d lr`. `d` estimates the distance from the first weights `p0` to the solution,
from two sums over all parameters, and never falls:

    r = β3 r + Σ (d² lr / d0) g (p0 - p)        s = β3 s + (d² lr / d0) g        d = max(d, d_coef r / Σ |s|)
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from .._errors import ConfigError
from .._numbers import BELOW_ONE, NOT_NEGATIVE, POSITIVE, Range
from ..compiler.decay import L2, SCALED
from ..rules import Rule, State, Value, maximum, minimum, sqrt, total, where
from ..rules.rule import Coefficients, Group
from .fused import FusedOptimizer
from .options import TorchOptions


def _coefficients(group: Group, step: int) -> Coefficients:
    (beta1, beta2), d = group["betas"], group["d"]
    k = min(step, group["k"] + 1)  # a parameter that starts late has taken fewer steps than the optimizer
    correction = math.sqrt(1 - beta2**k) / (1 - beta1**k) if group["use_bias_correction"] else 1.0
    step_size = d * group["lr"] * correction
    beta3 = math.sqrt(beta2) if group["beta3"] is None else group["beta3"]
    is_on = group["lr"] > 0  # at lr 0, the averages stand still
    return {
        **{name: group[name] for name in ("eps", "d0", "d_coef", "growth_rate", "weight_decay")},
        **{name: beta if is_on else 1.0 for name, beta in (("beta1", beta1), ("beta2", beta2), ("beta3", beta3))},
        "numerator_beta": beta3,
        "step_size": step_size,
        "in_numerator": d / group["d0"] * step_size,
        "in_s": d / group["d0"] * (d if group["safeguard_warmup"] else step_size) if is_on else 0.0,
        "is_on": float(is_on),
        "has_momentum": beta1 > 0,
        "decouple": bool(group["decouple"]),
    }


def _direction(param: Value, grad: Value, state: Any, c: Any) -> Value:
    if not c.decouple:
        grad = grad + c.weight_decay * param
    d = state.d
    if c.has_momentum:
        state.exp_avg = c.beta1 * state.exp_avg + (1 - c.beta1) * d * grad
    state.exp_avg_sq = c.beta2 * state.exp_avg_sq + (1 - c.beta2) * d * d * grad * grad
    state.s = c.beta3 * state.s + c.in_s * grad

    numerator = c.numerator_beta * state.d_numerator + total(c.in_numerator * grad * (state.p0 - param), "optimizer")
    denominator = total(abs(state.s) * c.is_on, "optimizer")
    has_begun = denominator != 0  # until there has been a gradient at an lr above 0, a step does not count
    estimate = c.d_coef * numerator / denominator
    d_max = maximum(state.d_max, estimate)
    grown = minimum(d_max, where(d == c.d0, maximum(d, estimate), d) * c.growth_rate)
    state.d, state.d_max = where(has_begun, grown, d), where(has_begun, d_max, state.d_max)
    state.d_numerator, state.k = where(has_begun, numerator, state.d_numerator), state.k + has_begun

    step_size = where(has_begun, c.step_size, 0.0)
    heading = (state.exp_avg if c.has_momentum else state.d * grad) / (sqrt(state.exp_avg_sq) + state.d * c.eps)
    return c.with_decay(step_size * heading, step_size * c.weight_decay if c.decouple else 0.0)


class Prodigy(FusedOptimizer):
    """Prodigy, as in prodigyopt: Adam that needs no learning rate.

    Args:
        params: Tensors, named tensors or group dicts.
        lr: A factor on the estimated learning rate d. Leave it at 1, and schedule it as usual.
        betas: Decay rates of the averages of the gradient and of its square.
        beta3: Decay rate of the sums that estimate d. Unset, it is the root of the second beta.
        eps: Times d, it is added to the root of the square average.
        weight_decay: Each step multiplies the weights by 1 - d * lr * weight_decay.
        decouple: If false, weight_decay is an L2 penalty instead.
        use_bias_correction: Correct the averages' bias, as Adam does.
        safeguard_warmup: Keep a warm-up of lr from inflating d.
        d0: The first value of d.
        d_coef: A factor on the estimate of d.
        growth_rate: The most that d is multiplied by in one step.
        fsdp_in_use: It has no effect, since sharding is always noticed.
        slice_p: It must be 1. To save memory, use state_dtype.
        **options: Any of `Options`, such as `clip=1.0` to clip the gradients, or `state_dtype="8bit"` to save memory.

    Example:
        >>> optimizer = Prodigy(model.named_parameters(), weight_decay=0.01, safeguard_warmup=True)
    """

    rule = Rule(
        "prodigy",
        {"exp_avg": 0.0, "exp_avg_sq": 0.0, "s": State(exact=True), "p0": State(None, exact=True)},
        _coefficients,
        direction=_direction,
        places_decay=True,
        once={"d": "d0", "d_max": "d0", "d_numerator": 0.0, "k": 0},
    )
    _ranges = {  # noqa: RUF012
        "eps": POSITIVE, "beta3": BELOW_ONE._replace(optional=True), "d0": POSITIVE, "d_coef": NOT_NEGATIVE,
        "growth_rate": Range(1.0, math.inf), "d": POSITIVE, "d_max": POSITIVE, "k": NOT_NEGATIVE,
    }  # fmt: skip
    _same_in_all_groups = ("betas", "beta3", "d0", "d_coef", "growth_rate")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **options: Unpack[TorchOptions],
    ) -> None:
        adam = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "decouple": decouple}
        estimate = {"beta3": beta3, "d0": d0, "d_coef": d_coef, "growth_rate": growth_rate, "slice_p": slice_p}
        switches = {"use_bias_correction": use_bias_correction, "safeguard_warmup": safeguard_warmup}
        super().__init__(params, {**adam, **estimate, **switches, "fsdp_in_use": fsdp_in_use}, **options)

    @classmethod
    def decay_style_of(cls, group: Mapping[str, Any]) -> str:
        return SCALED if group.get("decouple", True) else L2

    @classmethod
    def _validate(cls, group: Mapping[str, Any]) -> dict[str, Any]:
        if group["slice_p"] != 1:
            problem = (
                "the kernel takes every element into the estimate. Leave it at 1, and save memory with state_dtype"
            )
            raise ConfigError(problem, ["slice_p"])
        return super()._validate(group)
