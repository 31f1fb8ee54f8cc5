"""The errors for bad input, and the helpers that word their messages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

Key = str | int

_MOST_CHOICES = 30


class Place(NamedTuple):
    """Where a value was written: a file and line, or a flag."""

    source: str
    line: int | None = None

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"


class ConfigError(ValueError):
    """A setting is wrong.

    Attributes:
        problem: What is wrong.
        path: The keys that lead to the setting.
        place: The file and line, or the flag, where that is known.
    """

    def __init__(self, problem: str, path: Iterable[Key] = (), place: Place | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.path = tuple(path)
        self.place = place

    def __str__(self) -> str:
        parts = (self.place, ".".join(map(str, self.path)), self.problem)
        return printable(": ".join(str(part) for part in parts if part))


class CheckpointError(ValueError):
    """A checkpoint's folder is damaged, newer or not ours."""


@contextmanager
def under(*keys: Key) -> Iterator[None]:
    """Put `keys` in front of the path of any ConfigError raised inside."""
    try:
        yield
    except ConfigError as error:
        error.path = (*keys, *error.path)
        raise


def printable(text: str) -> str:
    """Escape control characters, so that a user's text cannot drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def brief(value: object) -> str:
    """A repr short enough for a message."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def fold(name: object) -> str:
    """The form in which names are compared: case, `_` and `-` do not count."""
    return str(name).lower().replace("_", "").replace("-", "")


def nearest(name: object, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice that `name` most resembles, if any does."""
    by_folded = {fold(choice): choice for choice in choices}
    matches = difflib.get_close_matches(fold(name)[:200], by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def unknown(what: str, name: object, choices: Iterable[str]) -> str:
    """Say that `name` is not a `what`, with the nearest choice. Of many choices, only the nearest are listed."""
    choices = list(choices)
    guess = nearest(name, choices)
    hint = f"; did you mean {guess!r}?" if guess else "."
    if len(choices) <= _MOST_CHOICES:
        return f"unknown {what} {brief(name)}{hint} Choices: {', '.join(choices) or 'there are none'}"
    by_folded = {fold(choice): choice for choice in choices}
    near = [by_folded[match] for match in difflib.get_close_matches(fold(name)[:200], by_folded, n=5, cutoff=0)]
    return f"unknown {what} {brief(name)}{hint} The nearest of the {len(choices)} choices: {', '.join(near)}"


def choose(what: str, name: object, choices: Iterable[str]) -> str:
    """The choice that `name` spells, or a ConfigError."""
    choices = list(choices)
    for choice in choices:
        if fold(choice) == fold(name):
            return choice
    raise ConfigError(unknown(what, name, choices))
