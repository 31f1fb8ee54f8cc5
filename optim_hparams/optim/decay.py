"""Warnings about fully decoupled weight decay. The styles themselves are in `compiler.decay`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from ..compiler.decay import lr_ratio

_SUSPICIOUS_DECAY = 1e-3
_ROUNDING_SLACK = 1e-6  # an fp32 tensor lr is this far from the number it was made from


class DecayAdvisor:
    """Warns, once for each cause, about fully decoupled decay that is stronger than was probably meant."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def review(self, settings: Mapping[str, Any]) -> None:
        decay, ratio = settings.get("weight_decay", 0.0), lr_ratio(settings)
        if decay >= _SUSPICIOUS_DECAY:
            self._warn(
                "decay",
                "weight_decay={} is fully decoupled here: at the base lr, weights are multiplied by {:.6g} every "
                "step. To match AdamW or SGD, use their weight_decay times lr",
                decay, 1 - decay,
            )  # fmt: skip
        if decay and ratio > 1 + _ROUNDING_SLACK:
            self._warn(
                "ratio",
                "lr is {:.4g} times the lr that its group started with, and fully decoupled decay grows with it: "
                "weights are multiplied by {:.6g} this step. Set the group's decay_lr to the peak lr",
                ratio, 1 - decay * ratio,
            )  # fmt: skip

    def _warn(self, cause: str, message: str, *figures: float) -> None:
        if cause not in self._given:
            self._given.add(cause)
            warnings.warn(message.format(*figures), stacklevel=4)
