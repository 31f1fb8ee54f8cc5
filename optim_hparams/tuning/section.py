"""The `search` section of a file: which optimizers to compare, and which settings to vary."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Optional

from .._decode import as_list, decode
from .._errors import ConfigError, brief, choose, fold, under
from .._numbers import plain
from ..hparams.base import CheckedHparams, described

AUTO = "auto"
MOST_RUNS = 10_000  # of each kind, for each optimizer
_RANGE_KEYS = ("range", "log_range")
_HOW_TO_WRITE = "write auto, a list of choices, {range: [low, high]} or {log_range: [low, high]}"


class SearchRange(NamedTuple):
    low: float
    high: float
    is_log: bool
    unit: str = ""  # such as % or ep
    is_whole: bool = False

    def share(self, value: float) -> float:
        """From 0 at the low end to 1 at the high end."""
        scale: Any = math.log if self.is_log else float
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def written(self, number: float) -> float | str:
        """A value as a recipe takes it. Three digits are enough, and keep the result readable."""
        digits = 3 + max(0, round(math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low))))
        number = round(number) if self.is_whole else min(max(float(f"{number:.{digits}g}"), self.low), self.high)
        return f"{number:.12g}{self.unit}" if self.unit else number


Values = SearchRange | list[Any] | str  # the text is `AUTO`


def combinations_of(space: Mapping[str, Values]) -> int | None:
    """How many different settings there are, or None if a range makes them endless."""
    return math.prod(map(len, space.values())) if all(isinstance(values, list) for values in space.values()) else None


@dataclass
class SearchHparams(CheckedHparams):
    """What `tune` varies. A recipe itself passes over this section."""

    optimizers: Optional[list[Any]] = described("Those to compare. By default, the recipe's own.", None)  # noqa: UP045
    space: Optional[dict[str, Any]] = described("Keys as in overrides, with their values. By default, lr: auto.", None)  # noqa: UP045
    trials: int = described("How many settings to try, for each optimizer.", 12)
    seeds: int = described("How many fresh runs each optimizer's best settings get.", 3)

    def __post_init__(self) -> None:
        with under("optimizers"):
            given = self.optimizers
            if isinstance(given, Mapping):
                self.optimizers = [{name: fields} for name, fields in given.items()]
            elif given is not None and not (listed := list(as_list(given, split=True))):
                raise ConfigError("the list is empty. Leave it out to tune the recipe's own optimizer")
            elif given is not None:
                self.optimizers = listed
        with under("space"):
            if not isinstance(self.space, Mapping | None) or self.space == {}:
                raise ConfigError(f"expected settings with their values, such as `lr: auto`, got {brief(self.space)}")
            self.values = _read_space(self.space or {"lr": AUTO})
        for name in ("trials", "seeds"):
            with under(name):
                setattr(self, name, count := decode(getattr(self, name), int))
                if not 1 <= count <= MOST_RUNS:
                    raise ConfigError(f"must be from 1 to {MOST_RUNS:,}, got {count}")


def _read_space(space: Mapping[str, Any]) -> dict[str, Values]:
    values: dict[str, Values] = {}
    for key, given in _with_dotted_keys(space):
        with under(key):
            if fold(key) in map(fold, values):
                raise ConfigError("it is given twice")
            values[key] = _read_values(given)
    return values


def _with_dotted_keys(space: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """TOML nests a dotted key, and YAML may."""
    for key, given in space.items():
        if isinstance(given, Mapping) and given and not any(_is_meant_as_range(*pair) for pair in given.items()):
            yield from ((f"{key}.{inner}", value) for inner, value in _with_dotted_keys(given))
        else:
            yield str(key), given


def _is_meant_as_range(key: Any, value: Any) -> bool:
    return "range" in fold(key) or fold(key) in ("low", "high", "min", "max")


def _read_values(given: Any) -> Values:
    if isinstance(given, str) and fold(given) == AUTO:
        return AUTO
    if isinstance(given, list | tuple) and given:
        try:
            return json.loads(json.dumps(plain(given)))  # as they will come back from the database
        except TypeError as error:
            raise ConfigError(f"a choice is a number, a text, or a list or mapping of them: {error}") from None
    if not isinstance(given, Mapping) or len(given) != 1:
        raise ConfigError(f"{_HOW_TO_WRITE}; got {brief(given)}")
    ((kind, ends),) = given.items()
    is_log = choose("kind of range", kind, _RANGE_KEYS) == "log_range"
    if not isinstance(ends, list | tuple) or len(ends) != 2:
        raise ConfigError(f"a range is [low, high], got {brief(ends)}")
    (low, low_unit), (high, unit) = map(_number_and_unit, ends)
    if low_unit != unit and (low_unit or low):
        raise ConfigError(f"both ends need the same unit, got {brief(ends)}")
    if not low < high or (is_log and low <= 0):
        raise ConfigError(f"the low end must be {'above 0 and ' * is_log}below the high end, got {brief(ends)}")
    return SearchRange(low, high, is_log, unit)


def _number_and_unit(end: Any) -> tuple[float, str]:
    if isinstance(end, str) and (found := re.fullmatch(r"(.*\d)\s*(%|[a-z]{2,3})", end)):
        return decode(found[1], float), found[2]
    return decode(end, float), ""
