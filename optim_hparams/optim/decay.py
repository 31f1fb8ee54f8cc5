"""The three styles of weight decay."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

L2, SCALED, DECOUPLED = STYLES = ("l2", "scaled", "decoupled")
DESCRIPTIONS = {L2: "L2 decay", SCALED: "decay scaled by lr", DECOUPLED: "fully decoupled decay"}

_SUSPICIOUS_DECAY = 1e-3
_ROUNDING_SLACK = 1e-6  # an fp32 tensor lr is this far from the number it was made from


def lr_ratio(group: Mapping[str, Any]) -> float:
    """How far the schedule has the lr from its base, which is what fully decoupled decay follows."""
    base = float(group.get("max_lr", group["decay_lr"]))  # OneCycleLR sets max_lr
    lr = float(group["lr"])
    return lr / base if base else float(lr != 0)


def decay_terms(style: str, settings: Mapping[str, Any]) -> tuple[float, float]:
    """`(l2, shrink)` for `grad += l2 * param` and `param *= shrink`."""
    decay = settings.get("weight_decay", 0.0)
    if style == L2:
        return decay, 1.0
    return 0.0, 1 - decay * (settings["lr"] if style == SCALED else lr_ratio(settings))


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
