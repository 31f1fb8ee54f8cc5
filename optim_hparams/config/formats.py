"""From a file's text to its top-level mapping and back, in YAML, JSON or TOML."""

from __future__ import annotations

import json
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from .._errors import ConfigError, Place
from . import yaml_io
from .node import MAX_DEPTH, TOO_DEEP, Node
from .objects import from_object
from .text import pasting_fault

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# DeepSpeed takes comments in its JSON. Strings are matched too, so that the // of a URL stays.
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*"?)|(?<![^\s,{}\[\]"])(?://[^\n]*|/\*.*?(?:\*/|\Z))', re.DOTALL)
# tomllib takes quadratic time and memory over one key's parts.
_TOO_MANY_PARTS = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*(?=\.)){{{MAX_DEPTH}}}""")


def parse_mapping(text: str, path: Path) -> Node:
    place, suffix = Place(str(path)), path.suffix.lower()
    if suffix == ".py":
        raise ConfigError(
            "this is Python code, and loading a recipe runs nothing. Write its settings as YAML, or run it yourself "
            "and pass the mapping to Recipe.load",
            place=place,
        )
    if suffix == ".json":
        text = _STRING_OR_COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
    root = _parse_toml(text, place) if suffix == ".toml" else yaml_io.parse(text, place)
    root.check()
    if not isinstance(root.value, dict | None):
        raise root.error("expected `key: value` pairs at the top of the file, such as `optimizer: adamw`")
    return replace(root, value=root.children, place=place)


def _parse_toml(text: str, place: Place) -> Node:
    if found := _TOO_MANY_PARTS.search(text):
        raise ConfigError(TOO_DEEP, place=place._replace(line=text.count("\n", 0, found.start()) + 1))
    try:
        return from_object(tomllib.loads(text), place)
    except RecursionError:
        raise ConfigError(TOO_DEEP, place=place) from None
    except ValueError as error:
        line = int(found[1]) if (found := re.search(r"at line (\d+)", str(error))) else None
        fault = line and pasting_fault(text.split("\n")[line - 1])
        raise ConfigError(fault or f"not valid TOML: {error}", place=place._replace(line=line)) from None


def dump(data: dict[str, Any], suffix: str) -> str:
    if suffix.lower() == ".toml":
        return tomli_w.dumps(_without_nulls(data))
    return json.dumps(data, indent=2) + "\n" if suffix.lower() == ".json" else yaml_io.dump(data)


def _without_nulls(data: Any) -> Any:
    """TOML has none, and an absent key means the same."""
    if isinstance(data, dict):
        return {key: _without_nulls(value) for key, value in data.items() if value is not None}
    return list(map(_without_nulls, data)) if isinstance(data, list) else data
