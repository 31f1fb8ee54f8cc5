"""The three styles of weight decay."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..rules.rule import Coefficients, Group
from ..rules.value import Value, where

L2, SCALED, DECOUPLED = STYLES = ("l2", "scaled", "decoupled")
DESCRIPTIONS = {L2: "L2 decay", SCALED: "decay scaled by lr", DECOUPLED: "fully decoupled decay"}

_IS_L2, _AMOUNT = "decay is L2", "decay amount"


def lr_ratio(group: Group) -> float:
    """The lr over its base value, which is what fully decoupled decay follows."""
    base = float(group.get("max_lr", group["decay_lr"]))  # OneCycleLR sets max_lr
    lr = float(group["lr"])
    return lr / base if base else float(lr != 0)


def coefficients(settings: Group) -> Coefficients:
    style, decay = settings["decay_style"], settings.get("weight_decay", 0.0)
    if style == L2:
        return {_IS_L2: True, _AMOUNT: decay}
    return {_IS_L2: False, _AMOUNT: decay * (settings["lr"] if style == SCALED else lr_ratio(settings))}


def penalised(grad: Value, weight: Value, c: Mapping[str, Any]) -> Value:
    """The gradient under L2 decay."""
    # Without decay, the product would still turn an infinite weight into NaN.
    return where(c[_AMOUNT] != 0, grad + c[_AMOUNT] * weight, grad) if c[_IS_L2] else grad


def shrunk(weight: Value, c: Mapping[str, Any]) -> Value:
    """The weight under the other two styles."""
    return weight if c[_IS_L2] else weight * (1 - c[_AMOUNT])
