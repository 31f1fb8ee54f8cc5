"""YAML and JSON to nodes, and plain data to YAML. Only the parser's events are used, so nothing is ever run."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import yaml

from .._errors import ConfigError, Place
from .node import MAX_DEPTH, TOO_DEEP, Node
from .objects import from_object
from .text import pasting_fault

MAX_ALIASED_VALUES = 100_000

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = ("", "~", "null", "Null", "NULL")
_CORE = "tag:yaml.org,2002:"
_PLAIN_TAGS = (None, "!", *(_CORE + name for name in ("str", "int", "float", "bool", "null", "map", "seq")))
_MISSING = "???"  # OmegaConf's mark for a value that must be given


class _Built(NamedTuple):
    node: Node
    size: int  # with aliases expanded
    height: int


class _Builder:
    """Builds nodes from the parser's events, within the limits on depth and aliases."""

    def __init__(self, events: Iterator[Any], place: Place, count_lines: bool) -> None:
        self._events, self._source, self._count_lines = events, place.source, count_lines
        self._anchors: dict[str, _Built] = {}
        self._aliased = 0

    def document(self) -> Node:
        found = Node(None, Place(self._source))
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._build(next(self._events), 1).node
                if node.value is not None and found.value is not None:
                    problem = "the file holds several YAML documents: keep one, or remove the `---` between them"
                    raise ConfigError(problem, place=self._place(event))
                found = found if node.value is None else node
        return found

    def _place(self, event: Any) -> Place:
        return Place(self._source, event.start_mark.line + 1 if self._count_lines else None)

    def _build(self, event: Any, depth: int) -> _Built:
        place = self._place(event)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), place, depth)
        if isinstance(event, yaml.ScalarEvent):
            is_bare = not event.style and event.tag in (None, _CORE + "null")
            node = Node(None if is_bare and event.value in _NULLS else event.value, place)
            built = _Built(
                node.left_open("the file leaves it as ???") if is_bare and node.value == _MISSING else node, 1, 0
            )
        elif depth > MAX_DEPTH:
            raise ConfigError(TOO_DEEP, place=place)
        else:
            built = self._collection(isinstance(event, yaml.MappingStartEvent), place, depth)
        if event.tag not in _PLAIN_TAGS:
            problem = f"the tag {event.tag.replace(_CORE, '!!')} is refused: a recipe is plain data, and runs nothing"
            built = built._replace(node=Node(built.node.value or "", place, problem))
        if event.anchor is not None:
            self._anchors[event.anchor] = built
        return built

    def _alias(self, anchor: str, place: Place, depth: int) -> _Built:
        if anchor not in self._anchors:
            raise ConfigError(
                f"the alias *{anchor} has no anchor before it; quote a glob that starts with *", place=place
            )
        built = self._anchors[anchor]
        self._aliased += built.size
        if self._aliased > MAX_ALIASED_VALUES:
            raise ConfigError(
                f"the aliases expand to more than the limit of {MAX_ALIASED_VALUES:,} values", place=place
            )
        if depth + built.height - 1 > MAX_DEPTH:
            raise ConfigError(f"through this alias, {TOO_DEEP}", place=place)
        return built

    def _collection(self, is_mapping: bool, place: Place, depth: int) -> _Built:
        items: list[Node] = []
        merges, size, height = set(), 1, 0
        for event in self._events:
            if isinstance(event, yaml.CollectionEndEvent):
                break
            if getattr(event, "value", None) == "<<" and not event.style:
                merges.add(len(items))
            node, item_size, item_height = self._build(event, depth + 1)
            items.append(node)
            size, height = size + item_size, max(height, item_height)
        return _Built(Node(_mapping(items, merges) if is_mapping else items, place), size, height + 1)


def _mapping(items: list[Node], merges: set[int]) -> dict[str, Node]:
    """A mapping from `items`, which are keys and values in turn. `merges` has the positions of `<<` keys."""
    written: dict[str, Node] = {}
    merged: dict[str, Node] = {}
    for index in range(0, len(items), 2):
        key, value = items[index], items[index + 1]
        name = key.value if isinstance(key.value, str) else "null" if key.value is None else "<complex key>"
        problem = key.problem or value.problem
        if index in merges:
            sources = value.value if isinstance(value.value, list) else [value]
            if all(isinstance(source.value, dict) and source.problem is None for source in sources):
                for source in sources:
                    for inherited, node in source.children.items():
                        merged.setdefault(inherited, node)
                continue
            problem = "a merge key takes a plain mapping, or a list of them"
        if name in written:
            problem = f"duplicate key, first given at {written[name].place}"
        written[name] = Node(value.value, key.place, problem, value.is_open and problem is value.problem)
    return {**merged, **written} if merged else written


def parse(text: str, place: Place, count_lines: bool = True) -> Node:
    try:
        return _Builder(iter(yaml.parse(text, Loader=_LOADER)), place, count_lines).document()
    except (yaml.YAMLError, UnicodeError) as error:
        try:  # a little valid JSON is not YAML: surrogate pairs, and tabs in some parsers
            return replace(from_object(json.loads(text), place), place=place)
        except (ValueError, RecursionError):
            raise _syntax_error(error, text, place, count_lines) from None


def _syntax_error(error: Exception, text: str, place: Place, count_lines: bool) -> ConfigError:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return ConfigError(f"not valid YAML: {str(error).splitlines()[0]}", place=place)
    line = "".join(text.split("\n")[mark.line : mark.line + 1])
    problem = f"not valid YAML: {getattr(error, 'problem', '')}"
    if "\t" in line[: len(line) - len(line.lstrip())]:
        problem = "the line is indented with a tab, which YAML forbids: use spaces"
    elif (odd := re.search(r"^[ \w-]+:\xa0", text, re.MULTILINE)) and odd.start() <= mark.index:
        place = Place(place.source, text.count("\n", 0, odd.start()) + 1 if count_lines else None)
        return ConfigError("a non-breaking space follows the colon: use a plain one", place=place)
    elif fault := pasting_fault(line):
        problem = fault
    elif "nesting depth" in problem:  # the parser reads ahead, and may meet its own limit first
        problem = TOO_DEEP
    elif "alias" in str(getattr(error, "context", "")):
        problem += "; quote a glob that starts with *"
    elif (start := getattr(error, "context_mark", None)) and start.line != mark.line:
        problem += f" ({getattr(error, 'context', '')} from line {start.line + 1})"
    return ConfigError(problem, place=Place(place.source, mark.line + 1 if count_lines else None))


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> Any:
        style = '"' if data == _MISSING or not data.isprintable() else None
        return self.represent_scalar(_CORE + "str", data, style)

    def represent_list(self, data: Any) -> Any:
        is_flat = not any(isinstance(item, dict | list) for item in data)
        return self.represent_sequence(_CORE + "seq", data, flow_style=is_flat)


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)


def dump(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**20)
