"""RMSprop as TensorFlow 1 defines it: the square average starts at 1 and eps goes under the root."""

from typing import Any

from . import rmsprop
from .rule import Coefficients, Group, Rule
from .value import Value, sqrt


def coefficients(group: Group, step: int) -> Coefficients:
    return {**rmsprop.coefficients(group, step), "lr_in_momentum": bool(group["lr_in_momentum"])}


def update(param: Value, grad: Value, state: Any, c: Any) -> Value:
    direction = grad / sqrt(rmsprop.update_variance(grad, state, c) + c.eps)
    if c.has_momentum and c.lr_in_momentum:
        state.momentum_buffer = c.momentum * state.momentum_buffer + c.lr * direction
        return param - state.momentum_buffer
    if c.has_momentum:
        direction = state.momentum_buffer = c.momentum * state.momentum_buffer + direction
    return param - c.lr * direction


RMSPROP_TF = Rule("rmsprop_tf", {"square_avg": 1.0, "momentum_buffer": 0.0, "grad_avg": 0.0}, coefficients, update)
