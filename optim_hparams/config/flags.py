"""Splitting command-line words into overrides."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from .._errors import ConfigError, Place, brief, fold
from .node import MAX_DEPTH, Node
from .objects import from_object
from .yaml_io import parse

ASSIGNMENT = re.compile(r"\+{0,2}([A-Za-z_][^=\s]*)=(.*)", re.DOTALL)  # Hydra users type the plus signs


class Override(NamedTuple):
    path: tuple[str, ...]
    node: Node
    is_bare: bool = False  # a flag without a value


def is_flag(word: str) -> bool:
    return re.match(r"--|-[A-Za-z]", word) is not None and not re.fullmatch(r"-(inf|nan)", word)


def parse_overrides(overrides: Iterable[Any] | Mapping[str, Any] | str) -> list[Override]:
    """Read the forms `--a.b 1`, `--a.b=1`, `a.b=1`, `--a.b 1 2` and `--a.b`."""
    if isinstance(overrides, list) and all(isinstance(item, Override) for item in overrides):
        return overrides
    if isinstance(overrides, Mapping):
        return [Override(_path(key, Place(key)), from_object(value, Place(key))) for key, value in overrides.items()]
    try:
        words = shlex.split(overrides) if isinstance(overrides, str) else list(map(str, overrides))
    except ValueError as error:
        raise ConfigError(f"the overrides cannot be split into words: {error}") from None

    flags: list[tuple[str, list[str]]] = []
    takes_values = False
    for word in words:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            flags.append((name, [value] if equals else []))
            takes_values = not equals
        elif assignment := ASSIGNMENT.fullmatch(word):
            flags.append((assignment[1], [assignment[2]]))
            takes_values = False
        elif takes_values and not is_flag(word):
            flags[-1][1].append(word)
        else:
            raise ConfigError(f"{brief(word)} is not an override: write --key value, --key=value or key=value")
    return [_override(name, values) for name, values in flags]


def _path(name: str, place: Place) -> tuple[str, ...]:
    path = tuple(name.removeprefix("--").split("."))
    if "" in path or len(path) > MAX_DEPTH:
        raise ConfigError("a flag's name is keys joined by single dots", place=place)
    return path


def _override(name: str, values: list[str]) -> Override:
    place = Place(name)
    path = _path(name, place)
    if not values:
        return Override(path, Node(True, place), is_bare=True)
    text = " ".join(values)  # the shell splits `[0.9, 0.95]` at its space
    if text[:1] + text[-1:] in ("[]", "{}") and fold(path[-1]) != "regex":
        return Override(path, replace(parse(text, place, count_lines=False), place=place))
    if len(values) > 1 and not text.startswith("("):
        return Override(path, Node(None, place).holding([value.removesuffix(",") for value in values]))
    return Override(path, Node(None if text in ("null", "None", "~") else text, place, is_literal=True))
