"""Python's and OmegaConf's containers to nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .._errors import Place
from .node import MAX_DEPTH, TOO_DEEP, Node


def from_object(data: Any, place: Place | None = None) -> Node:
    return _convert(data, place, 1, False, {})


def _convert(data: Any, place: Place | None, depth: int, is_literal: bool, seen: dict[int, tuple[Any, Node]]) -> Node:
    if isinstance(data, str | bytes) or not isinstance(data, Mapping | Sequence):
        return Node(data, place, is_literal=is_literal)
    if id(data) in seen:
        return seen[id(data)][1]
    if depth > MAX_DEPTH:
        return Node("", place, TOO_DEEP)
    seen[id(data)] = data, Node("", place, "it contains itself")
    # OmegaConf resolves `${...}` as it is read, with the application's own resolvers and parent config.
    is_omegaconf = type(data).__module__.startswith("omegaconf")

    def child(key: Any) -> Node:
        try:
            item = data[key]
        except Exception as error:  # a resolver may raise anything
            return Node("", place).left_open(f"OmegaConf cannot resolve it: {str(error).partition(chr(10))[0]}")
        return _convert(item, place, depth + 1, is_omegaconf, seen)

    value = {str(key): child(key) for key in data} if isinstance(data, Mapping) else list(map(child, range(len(data))))
    seen[id(data)] = data, Node(value, place)
    return seen[id(data)][1]
