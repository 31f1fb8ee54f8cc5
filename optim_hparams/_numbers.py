"""Checking that a setting is a number in its range, and turning other libraries' containers into plain ones."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ._errors import ConfigError, brief

_LARGEST = sys.float_info.max
_JUST_ABOVE_ZERO, _JUST_BELOW_ONE = math.nextafter(0.0, 1.0), math.nextafter(1.0, 0.0)


class Range(NamedTuple):
    """The values that a setting may take, both ends included."""

    least: float = 0.0
    most: float = _LARGEST
    optional: bool = False  # whether None is allowed too

    def __str__(self) -> str:
        upper = {_LARGEST: "finite", _JUST_BELOW_ONE: "below 1"}.get(self.most, f"at most {self.most:g}")
        lower = "above 0" if self.least == _JUST_ABOVE_ZERO else f"at least {self.least:g}"
        return " and ".join(
            text for text, holds in ((lower, self.least > -_LARGEST), (upper, self.most < math.inf)) if holds
        )


NOT_NEGATIVE, SHARE, BELOW_ONE = Range(), Range(most=1.0), Range(most=_JUST_BELOW_ONE)
POSITIVE, BETWEEN_0_AND_1 = Range(_JUST_ABOVE_ZERO), Range(_JUST_ABOVE_ZERO, _JUST_BELOW_ONE)
FINITE, NOT_POSITIVE = Range(-_LARGEST), Range(-_LARGEST, 0.0)


def number(key: str, value: Any, allowed: Range = NOT_NEGATIVE) -> float:
    """`value` as a float, or a ConfigError."""
    if type(value) is float and allowed.least <= value <= allowed.most:  # a step checks every setting
        return value
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ConfigError(f"expected a number, got {brief(value)}", [key])
    if not allowed.least <= float(value) <= allowed.most:
        raise ConfigError(f"must be {allowed}, got {value}", [key])
    return float(value)


def whole_number(key: str, value: Any, least: int) -> int:
    if number(key, value, Range(least)) % 1:
        raise ConfigError(f"expected a whole number, got {value}", [key])
    return int(value)


def lr_in_effect(group: Mapping[str, Any]) -> float:
    """The lr to log. Prodigy's is only a factor on its own estimate."""
    return float(group.get("lr") or 0) * (group["d"] if group.get("rule") == "prodigy" else 1)


def plain(value: Any) -> Any:
    """Builtin types in place of NumPy's and OmegaConf's, which `weights_only=True` would not load."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return tuple(map(plain, value)) if isinstance(value, tuple) else list(map(plain, value))
    return value
