"""Lion (Chen et al., 2023): every element moves by lr, in the direction of an interpolated momentum."""

from typing import Any

from .rule import Coefficients, Group, Rule
from .value import Value, sign


def coefficients(group: Group, step: int) -> Coefficients:
    return {"lr": group["lr"], "beta1": group["betas"][0], "beta2": group["betas"][1]}


def update(param: Value, grad: Value, state: Any, c: Any) -> Value:
    direction = sign(c.beta1 * state.exp_avg + (1 - c.beta1) * grad)
    state.exp_avg = c.beta2 * state.exp_avg + (1 - c.beta2) * grad
    return param - c.lr * direction


LION = Rule("lion", {"exp_avg": 0.0}, coefficients, update)
