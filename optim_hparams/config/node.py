"""A tree of values, each with the place where it was written."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from .._decode import decode
from .._errors import ConfigError, Key, Place, fold

SECTIONS = ("optimizer", "param_groups", "clip", "scheduler", "max_duration", "kernel")
SEARCH = "search"  # the section that `tune` reads, and a recipe passes over
MAX_DEPTH = 64
TOO_DEEP = f"the nesting is deeper than the limit of {MAX_DEPTH}"


@dataclass(frozen=True, slots=True)
class Node:
    """A file's scalars stay text until a field's type says what they are.

    A `problem` is raised only if the value is used, so that the rest of a trainer's file cannot stop a load.
    """

    value: Any  # a dict or list of nodes, or a scalar
    place: Place | None = None
    problem: str | None = None
    is_open: bool = False  # the file leaves the value to someone else, so an override settles the problem
    is_literal: bool = False  # `${...}` in it is just text

    @property
    def children(self) -> dict[str, Node]:
        return self.value if isinstance(self.value, dict) else {}

    @property
    def entries(self) -> dict[str, Node]:
        """A mapping's children, or a list's items under their numbers."""
        return {str(n): item for n, item in enumerate(self.value)} if isinstance(self.value, list) else self.children

    @property
    def chosen_name(self) -> str:
        """The name of the optimizer or schedule here, whether it is written as `name` or as `{name: settings}`."""
        return self.value if isinstance(self.value, str) else next(iter(self.children), "")

    def key_for(self, name: Key) -> str | None:
        """The key that spells `name`."""
        if name in self.children:
            return str(name)
        folded = fold(name)
        return next((key for key in self.children if fold(key) == folded), None)

    def find(self, *path: str) -> Node | None:
        node = self
        for name in path:
            if (key := node.key_for(name)) is None:
                return None
            node = node.children[key]
        return node

    def holding(self, value: Any) -> Node:
        """New data, written at this node's place."""
        if isinstance(value, Node):
            return value
        if isinstance(value, Mapping):
            value = {key: self.holding(item) for key, item in value.items()}
        elif isinstance(value, list):
            value = list(map(self.holding, value))
        return Node(value, self.place, is_literal=True)

    def left_open(self, problem: str) -> Node:
        return replace(self, problem=problem, is_open=True)

    def error(self, problem: str, *path: Key) -> ConfigError:
        return ConfigError(problem, path, self.place)

    def check(self, *path: Key) -> None:
        if self.problem is not None:
            raise self.error(self.problem + (_override_hint(path) if self.is_open else ""), *path)

    def plain(self, *path: Key) -> Any:
        """The data without places. `path` leads to this node, for errors."""
        self.check(*path)
        if isinstance(self.value, dict):
            return {key: child.plain(*path, key) for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain(*path, index) for index, child in enumerate(self.value)]
        return self.value

    def read(self, kind: Any, *path: Key) -> Any:
        """The value as a `kind`, for a setting that a dialect acts on itself."""
        if self.problem is not None:
            raise self.error(self.problem, *path)
        try:
            return decode(self.plain(*path), kind)
        except ConfigError as error:
            raise self.error(error.problem, *path) from None

    def locate(self, path: Iterable[Key]) -> Place | None:
        """The place of what `path` leads to, or of the nearest thing above it."""
        node = self
        for key in path:
            if isinstance(node.value, list) and isinstance(key, int):
                node = node.value[key] if key < len(node.value) else node
                continue
            if isinstance(node.value, list) and len(node.value) == 1:
                node = node.value[0]
            children = node.children
            found = node.key_for(key) or (key if key in children else None)
            if found is None and len(children) == 1 and next(iter(children.values())).children:
                found = next(iter(children))  # a schedule under an alias
            node = node if found is None else children[str(found)]
        return node.place


def _override_hint(path: tuple[Key, ...]) -> str:
    if len(path) >= 3 and path[0] == "optimizer":
        return f". Pass --{path[2]} VALUE, or the override optimizer.{path[2]}=VALUE"
    return f". Pass --{'.'.join(map(str, path))} VALUE"
