"""The two cautious add-ons, each of which acts only where two signs agree.

Cautious updates are from Liang et al. (2024), and cautious weight decay from Chen et al. (2025).
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..rules.reductions import mean
from ..rules.rule import Coefficients, Group
from ..rules.value import Value, as_float, maximum, sign, where

UPDATE, DECAY = "cautious update", "cautious decay"

_LEAST_SHARE = 1e-3  # as in timm


def coefficients(settings: Group) -> Coefficients:
    return {UPDATE: bool(settings.get("cautious")), DECAY: bool(settings.get("cautious_decay"))}


def update(direction: Value, grad: Value, c: Mapping[str, Any]) -> Value:
    """`direction` where it agrees with the gradient, scaled up to make up for the rest."""
    if not c[UPDATE]:
        return direction
    agrees = as_float(sign(direction) * grad > 0)  # the plain product of two small numbers may underflow to 0
    return direction * agrees / maximum(mean(agrees), _LEAST_SHARE)


def decay(decayed: Value, undecayed: Value | float, direction: Value, weight: Value, c: Mapping[str, Any]) -> Value:
    """`decayed` where `direction` moves the weight towards 0 anyway."""
    return where(sign(direction) * weight >= 0, decayed, undecayed) if c[DECAY] else decayed
