"""Stochastic gradient descent, with heavy-ball or Nesterov momentum (Sutskever et al., 2013)."""

from typing import Any

from .rule import Coefficients, Group, Rule
from .value import Value


def coefficients(group: Group, step: int) -> Coefficients:
    return {
        "lr": group["lr"],
        "momentum": group["momentum"],
        # As in torch, the first gradient enters the buffer whole.
        "share": 1.0 if step == 1 else 1 - group["dampening"],
        "has_momentum": group["momentum"] != 0,
        "nesterov": bool(group["nesterov"]),
    }


def update(param: Value, grad: Value, state: Any, c: Any) -> Value:
    if c.has_momentum:
        state.momentum_buffer = c.momentum * state.momentum_buffer + c.share * grad
        grad = grad + c.momentum * state.momentum_buffer if c.nesterov else state.momentum_buffer
    return param - c.lr * grad


SGD = Rule("sgd", {"momentum_buffer": 0.0}, coefficients, update)
