"""Reading a value by its field's type, whether it comes as text from a file or as an object from Python."""

from __future__ import annotations

import math
import numbers
import re
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ._errors import ConfigError, brief, under

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_BOOLS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LONGEST_NUMBER = 400

# What YAML 1.1 or a locale would read as another number.
_TRAPS = {
    r"[-+]?\d+,\d+(e[-+]?\d+)?": "write a decimal point, not a comma",
    r"[-+]?0\d+": "YAML 1.1 reads a leading zero as octal, so leave it out",
    r"[-+]?\d+(:\d+)+(\.\d*)?": "YAML 1.1 reads colons as base 60, so write it in decimal",
    r"[-+]?0[xob]\w+": "write it in decimal",
    r"[-+]?\.?(nan|inf|infinity)": "it must be finite",
}


class FieldType(NamedTuple):
    """An annotation, taken apart."""

    items: tuple[Any, ...]
    is_list: bool
    is_optional: bool


def field_type(annotation: Any) -> FieldType:
    def alternatives(hint: Any) -> tuple[Any, ...]:
        return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)

    given = tuple(hint for hint in alternatives(annotation) if hint is not type(None))
    is_optional = len(given) < len(alternatives(annotation))
    if len(given) == 1 and typing.get_origin(given[0]) is list:
        return FieldType(alternatives(typing.get_args(given[0])[0]), True, is_optional)
    return FieldType(given, False, is_optional)


def decode(value: Any, annotation: Any, may_be_infinite: bool = False) -> Any:
    if may_be_infinite and re.fullmatch(r"\+?\.?inf(inity)?", str(value).strip(), re.IGNORECASE):
        return math.inf
    items, is_list, is_optional = field_type(annotation)
    if value is None and is_optional:
        return None
    if not is_list:
        return _scalar(value, items)
    decoded = []
    for index, item in enumerate(as_list(value, split=str not in items or len(items) > 1)):
        with under(index):
            decoded.append(_scalar(item, items))
    return decoded


def as_list(value: Any, split: bool = False) -> list[Any]:
    """A lone value is a list of one. With `split`, so are `(a, b)` and `a,b` lists of two."""
    if isinstance(value, str):
        if not split:
            return [value]
        text = value.strip()
        text = text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text
        return re.split(r"[,\s]+", text.strip(" ,")) if text.strip() else []
    if hasattr(value, "tolist"):
        value = value.tolist()
    return [] if value is None else list(value) if isinstance(value, Sequence) else [value]


def _scalar(value: Any, kinds: tuple[Any, ...]) -> Any:
    if not set(kinds) <= {bool, int, float, str}:
        return value  # a nested object, which its owner reads
    if bool in kinds:
        if isinstance(value, bool) or (isinstance(value, str) and value.strip().lower() in _BOOLS):
            return value if isinstance(value, bool) else _BOOLS[value.strip().lower()]
        if len(kinds) == 1:
            raise ConfigError(f"expected true or false, got {_shown(value)}")
    if str in kinds and isinstance(value, str):
        return value
    if int not in kinds and float not in kinds:
        raise ConfigError(f"expected text, got {_shown(value)}")
    number = _number(value)
    if int in kinds and number == int(number):
        return int(number)
    if float not in kinds:
        raise ConfigError(f"expected a whole number, got {_shown(value)}")
    return float(number)


def _number(value: Any) -> float:
    if isinstance(value, str) and len(value) <= _LONGEST_NUMBER:
        text = re.sub(r"(?<=\d)_(?=\d)", "", value.strip())
        for trap, advice in _TRAPS.items():
            if re.fullmatch(trap, text, re.IGNORECASE):
                raise ConfigError(f"{brief(value)} is not read as a number: {advice}")
        if _NUMBER.fullmatch(text):
            value = int(text) if text.lstrip("+-").isdigit() else float(text)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ConfigError(f"expected a number, got {_shown(value)}")
    if not abs(value) < 1e308 or math.isnan(value):  # type: ignore[operator]
        raise ConfigError("it must be finite")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _shown(value: Any) -> str:
    return "nothing" if value is None else "a mapping" if isinstance(value, Mapping) else brief(value)
