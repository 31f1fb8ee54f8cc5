"""Checking a group's hyperparameters, when it is added and again at each step."""

from __future__ import annotations

import inspect
import math
import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .._errors import ConfigError, brief

UNBOUNDED = sys.float_info.max
_BELOW_ONE = math.nextafter(1.0, 0.0)


def number(key: str, value: Any, most: float = UNBOUNDED) -> float:
    """`value` as a float from 0 to `most`."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ConfigError(f"expected a number, got {brief(value)}", [key])
    if not 0 <= float(value) <= most:
        upper = {UNBOUNDED: "finite", _BELOW_ONE: "below 1"}.get(most, f"at most {most:g}")
        raise ConfigError(f"must be at least 0 and {upper}, got {value}", [key])
    return float(value)


def plain(value: Any) -> Any:
    """Builtin types in place of NumPy's and OmegaConf's, which `weights_only=True` would not load."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return tuple(map(plain, value)) if isinstance(value, tuple) else list(map(plain, value))
    return value


class Checker:
    """The checks for one optimizer class, from its signature and its upper limits."""

    def __init__(self, optimizer_class: type, limits: Mapping[str, float]) -> None:
        defaults = {name: arg.default for name, arg in inspect.signature(optimizer_class).parameters.items()}
        self._limits = list({"lr": UNBOUNDED, "weight_decay": UNBOUNDED, "eps": UNBOUNDED, **limits}.items())
        self._switches = ["maximize", *(name for name, default in defaults.items() if isinstance(default, bool))]
        betas = defaults.get("betas")
        self._beta_count = len(betas) if isinstance(betas, tuple | list) else None

    def read(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """A copy of `group` with its numbers checked and made floats. It runs for every group at every step."""
        settings = dict(group)
        for key, most in self._limits:
            value = settings.get(key, 0.0)
            if type(value) is not float or not 0 <= value <= most:
                settings[key] = number(key, value, most)
        if "betas" in settings:
            betas = settings["betas"]
            if type(betas) is not tuple or len(betas) != self._beta_count:
                settings["betas"] = self._read_betas(betas)
            else:
                for beta in betas:
                    if type(beta) is not float or not 0 <= beta < 1:
                        settings["betas"] = self._read_betas(betas)
        return settings

    def check_switches(self, group: Mapping[str, Any]) -> None:
        for key in self._switches:
            if group.get(key, False) not in (True, False):
                raise ConfigError(f"expected true or false, got {brief(group[key])}", [key])

    def _read_betas(self, betas: Any) -> tuple[float, ...]:
        is_list = isinstance(betas, Sequence | np.ndarray | Tensor) and not isinstance(betas, str)
        if not is_list or self._beta_count not in (None, len(betas)):
            raise ConfigError(f"expected {self._beta_count or 'a list of'} numbers, got {brief(betas)}", ["betas"])
        return tuple(number("betas", beta, _BELOW_ONE) for beta in betas)
