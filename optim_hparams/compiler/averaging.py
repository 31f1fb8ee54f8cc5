"""The add-on that keeps an exponential moving average of the weights."""

from __future__ import annotations

import torch

from ..rules.rule import Coefficients, Group
from ..rules.value import Value
from .program import StateLayout

AVERAGE = "weight_average"
OF_BUFFER = "buffer_average."  # before a buffer's name, the key of its average
SWITCH, SHARE = "averaging on", "averaging share"


def coefficients(settings: Group) -> Coefficients:
    decay = settings.get("ema_decay")
    return {SWITCH: decay is not None, SHARE: 1 - (decay or 0.0)}


def layout(real: torch.dtype) -> StateLayout:
    """The average keeps full precision: its steps are so small that fewer bits would leave mostly rounding noise."""
    return StateLayout(None, real)


def warmed_up(decay: float, step: float) -> float:
    return min(decay, (1 + step) / (10 + step))


def updated(average: Value, weight: Value, share: Value) -> Value:
    # The comparison keeps an infinite weight, such as a mask's, from turning its average into NaN.
    return Value("where", (weight == average, average, average + share * (weight - average)))
