"""Adam (Kingma and Ba, 2015), with the AMSGrad maximum (Reddi et al., 2018)."""

import math
from typing import Any

from .rule import Coefficients, Group, Rule
from .value import Value, maximum, sqrt


def coefficients(group: Group, step: int) -> Coefficients:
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


def update_moments(grad: Value, state: Any, c: Any) -> None:
    state.exp_avg = c.beta1 * state.exp_avg + (1 - c.beta1) * grad
    state.exp_avg_sq = c.beta2 * state.exp_avg_sq + (1 - c.beta2) * grad * grad


def update(param: Value, grad: Value, state: Any, c: Any) -> Value:
    update_moments(grad, state, c)
    square = state.exp_avg_sq
    if c.amsgrad:
        square = state.max_exp_avg_sq = maximum(state.max_exp_avg_sq, square)
    return param - c.step_size * state.exp_avg / (sqrt(square) + c.eps)


ADAM = Rule("adam", {"exp_avg": 0.0, "exp_avg_sq": 0.0, "max_exp_avg_sq": 0.0}, coefficients, update)
