"""RMSprop (Tieleman and Hinton, 2012) as torch defines it, with the centered form (Graves, 2013)."""

from typing import Any

from .rule import Coefficients, Group, Rule
from .value import Value, maximum, sqrt


def coefficients(group: Group, step: int) -> Coefficients:
    return {
        "lr": group["lr"],
        "alpha": group["alpha"],
        "eps": group["eps"],
        "momentum": group["momentum"],
        "has_momentum": group["momentum"] != 0,
        "centered": bool(group["centered"]),
    }


def update_variance(grad: Value, state: Any, c: Any) -> Value:
    state.square_avg = c.alpha * state.square_avg + (1 - c.alpha) * grad * grad
    if not c.centered:
        return state.square_avg
    state.grad_avg = c.alpha * state.grad_avg + (1 - c.alpha) * grad
    # Rounding can take the difference below 0, where the root would be NaN.
    return maximum(state.square_avg - state.grad_avg * state.grad_avg, 0.0)


def update(param: Value, grad: Value, state: Any, c: Any) -> Value:
    direction = grad / (sqrt(update_variance(grad, state, c)) + c.eps)
    if c.has_momentum:
        direction = state.momentum_buffer = c.momentum * state.momentum_buffer + direction
    return param - c.lr * direction


RMSPROP = Rule("rmsprop", {"square_avg": 0.0, "momentum_buffer": 0.0, "grad_avg": 0.0}, coefficients, update)
