"""The add-on that keeps an exponential moving average of the weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ..rules.rule import Coefficients, Group
from ..rules.value import Value
from .program import StateLayout, Variant

AVERAGE = "weight_average"
SWITCH, _SHARE = "averaging on", "averaging share"


def coefficients(settings: Group) -> Coefficients:
    decay = settings["add_ons"].get("ema_decay")
    return {SWITCH: decay is not None, _SHARE: 1 - (decay or 0.0)}


def layout(variant: Variant) -> StateLayout:
    """The average becomes a model's weights, for which 8 bits are too few."""
    return StateLayout(None, torch.bfloat16 if variant.state_dtype == torch.uint8 else variant.state_dtype)


def updated(average: Value, weight: Value, c: Mapping[str, Any]) -> Value:
    # The comparison keeps an infinite weight, such as a mask's, from turning its average into NaN.
    return Value("where", (weight == average, average, average + c[_SHARE] * (weight - average)))
