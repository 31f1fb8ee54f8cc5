"""Checking a group's hyperparameters, when it is added and again at each step."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .._errors import ConfigError, brief
from .._numbers import BELOW_ONE, NOT_NEGATIVE, SHARE, Range, number
from ..compiler.decay import L2
from .options import OPTIONS

_CANNOT_HONOUR = {
    "capturable": "the step computes its coefficients on the host, so it cannot be captured in a CUDA graph",
    "differentiable": "the kernels record nothing for autograd",
}

# A setting's range, or one for each of its items.
Ranges = Mapping[str, Range | list[Range]]


class Checker:
    """The checks for one optimizer class, from its signature and the ranges that it declares."""

    def __init__(self, optimizer_class: Any, ranges: Ranges) -> None:
        defaults = {name: arg.default for name, arg in inspect.signature(optimizer_class).parameters.items()}
        defaults |= {name: option.default for name, option in OPTIONS.items()}
        self._class = optimizer_class
        self._switches = [name for name, default in defaults.items() if isinstance(default, bool)]
        every = {
            "lr": NOT_NEGATIVE,
            "weight_decay": NOT_NEGATIVE,
            "eps": NOT_NEGATIVE,
            "ema_decay": SHARE._replace(optional=True),
            **ranges,
        }
        self._numbers = [(key, *allowed) for key, allowed in every.items() if isinstance(allowed, Range)]
        betas = defaults.get("betas")
        self._lists: dict[str, list[Range] | None] = {
            "betas": [BELOW_ONE] * len(betas) if isinstance(betas, tuple | list) else None,
            **{key: allowed for key, allowed in every.items() if isinstance(allowed, list)},
        }

    def read(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """A copy of `group` with its numbers checked and made floats. It runs for every group at every step."""
        settings = dict(group)
        for key, least, most, optional in self._numbers:
            value = settings.get(key, least)
            if not (type(value) is float and least <= value <= most) and not (optional and value is None):
                settings[key] = number(key, value, Range(least, most))
        for key, ranges in self._lists.items():
            if key in settings and not _are_within(settings[key], ranges):
                settings[key] = _read_list(key, settings[key], ranges)
        if settings.get("cautious_decay") and self._class.decay_style_of(settings) == L2:
            raise ConfigError(
                f"{self._class.__name__}'s L2 decay is added to the gradient, so it cannot be left out where the step "
                "disagrees with it. Use an optimizer with scaled or decoupled decay, such as adamw",
                ["cautious_decay"],
            )
        return settings

    def validate(self, group: Mapping[str, Any]) -> None:
        """The checks that `read` leaves out."""
        for key, reason in _CANNOT_HONOUR.items():
            if isinstance(group.get(key), Tensor) or group.get(key):
                raise ConfigError(f"not supported: {reason}", [key])
        for key in group.keys() & {"lr_mult", "decay_lr"}:
            number(key, group[key])
        seed = group.get("rounding_seed", 0)
        if not isinstance(seed, int) or not 0 <= seed < 2**63:
            raise ConfigError(f"expected a whole number from 0 to 2**63 - 1, got {brief(seed)}", ["rounding_seed"])
        for key in self._switches:
            value = group.get(key, False)
            if getattr(value, "ndim", 0) or value not in (True, False):
                raise ConfigError(f"expected true or false, got {brief(group[key])}", [key])


def _are_within(values: Any, ranges: list[Range] | None) -> bool:
    if ranges is None or type(values) is not tuple or len(values) != len(ranges):
        return False
    for value, allowed in zip(values, ranges):  # a generator would take twice as long
        if type(value) is not float or not allowed.least <= value <= allowed.most:
            return False
    return True


def _read_list(key: str, values: Any, ranges: list[Range] | None) -> tuple[float | None, ...]:
    is_list = isinstance(values, Sequence | np.ndarray | Tensor) and not isinstance(values, str)
    if not is_list or (ranges is not None and len(ranges) != len(values)):
        raise ConfigError(f"expected {len(ranges) if ranges else 'a list of'} numbers, got {brief(values)}", [key])
    pairs = zip(values, ranges or [BELOW_ONE] * len(values))
    return tuple(
        None if value is None and allowed.optional else number(key, value, allowed) for value, allowed in pairs
    )
