"""Times such as `100`, `8ep` or `6%`, and their conversion to steps."""

from __future__ import annotations

import math
import numbers
import re
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import NamedTuple

from .._errors import ConfigError, brief, unknown

UNITS = ("ba", "ep", "sp", "tok", "dur", "%")
_SIZE_OF = {"ep": "steps_per_epoch", "sp": "batch_size", "tok": "tokens_per_batch"}
_TIME = re.compile(r"((?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:e[-+]?\d\d?)?) ?([a-z%]*)", re.ASCII)


class Time(NamedTuple):
    amount: Fraction  # exact, so that 6% of 10,000 is not 599.99
    unit: str


def parse_time(time: str | float) -> Time:
    text = re.sub(r"(?<=\d)_(?=\d)", "", str(time).strip().lower())
    match = _TIME.fullmatch(text)
    if match is None or re.match(r"0\d", text):
        hint = "; write a decimal point, not a comma" if "," in text else ""
        raise ConfigError(f"expected a time such as 100, 100ba, 8ep, 4096sp, 1e9tok or 6%, got {brief(time)}{hint}")
    amount, unit = Fraction(match[1]), match[2] or "ba"
    if unit not in UNITS:
        raise ConfigError(unknown("time unit", unit, UNITS))
    if not match[2] and amount.denominator != 1:
        raise ConfigError(f"a bare number counts steps, so {text} needs a unit: {text}dur is that share of the run")
    return Time(amount / 100, "dur") if unit == "%" else Time(amount, unit)


@dataclass(frozen=True)
class Clock:
    """What is known about the run."""

    total_steps: int | None = None
    steps_per_epoch: int | None = None
    batch_size: int | None = None
    tokens_per_batch: int | None = None

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            value = getattr(self, name)
            if value is None:
                continue
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            if not (is_number and float(value) >= 1 and float(value) % 1 == 0):
                raise ConfigError(f"{name} must be a whole number above 0, got {brief(value)}")
            object.__setattr__(self, name, int(float(value)))

    def steps(self, time: str | float) -> float:
        """A share of the run is rounded down to whole steps, as in Composer. Other units may end mid-step."""
        amount, unit = parse_time(time)
        if unit == "ba" or amount == 0:
            return float(amount)
        if unit == "dur":
            if self.total_steps is None:
                share = f"{time}, the whole run," if amount == 1 else time
                raise ConfigError(f"{share} needs the run's length: pass total_steps, or set max_duration")
            return float(math.floor(amount * self.total_steps))
        size = getattr(self, _SIZE_OF[unit])
        if size is None:
            raise ConfigError(f"{time} cannot be converted to steps without {_SIZE_OF[unit]}")
        return float(amount * size if unit == "ep" else amount / size)
