"""Rectified Adam (Liu et al., 2020): momentum alone until the second moment's variance is bounded."""

import math
from typing import Any

from .adam import update_moments
from .rule import Coefficients, Group, Rule
from .value import Value, sqrt, where


def coefficients(group: Group, step: int) -> Coefficients:
    beta1, beta2 = group["betas"]
    correction = 1 - beta2**step
    rho_limit = 2 / (1 - beta2) - 1
    rho = rho_limit - 2 * step * beta2**step / correction
    step_size = group["lr"] / (1 - beta1**step)
    rectified = rho > 5
    if rectified:
        variance = (rho - 4) * (rho - 2) * rho_limit / ((rho_limit - 4) * (rho_limit - 2) * rho)
        step_size *= math.sqrt(variance * correction)
    # A number rather than a switch, so that both phases share one kernel.
    return {"beta1": beta1, "beta2": beta2, "eps": group["eps"], "step_size": step_size, "rectified": float(rectified)}


def update(param: Value, grad: Value, state: Any, c: Any) -> Value:
    update_moments(grad, state, c)
    direction = where(c.rectified, state.exp_avg / (sqrt(state.exp_avg_sq) + c.eps), state.exp_avg)
    return param - c.step_size * direction


RADAM = Rule("radam", {"exp_avg": 0.0, "exp_avg_sq": 0.0}, coefficients, update)
