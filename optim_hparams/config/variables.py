"""Overrides that are not of a recipe's sections: those of keys that references read, and those of other recipes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from .._errors import ConfigError, fold
from . import dialects
from .dialects.view import View
from .flags import Override
from .interpolation import Resolver
from .node import Node
from .overrides import section_of

Path = tuple[str, ...]  # of folded keys


def folded(keys: Iterable[object]) -> Path:
    return tuple(map(fold, keys))


def variables_of(root: Node) -> set[Path]:
    """The keys outside our sections that a reference reads."""
    resolver = Resolver(root, only_follows=True)
    with suppress(ConfigError):  # a limit, which is reported if the recipe itself reaches it
        resolver.resolve(root, ())
    return {folded(path) for path in resolver.followed if path and not section_of(str(path[0]))}


def of_variables(flags: Sequence[Override], root: Node) -> list[Override]:
    candidates = [flag for flag in flags if not section_of(flag.path[0]) and root.find(flag.path[0]) is not None]
    variables = variables_of(root) if candidates else set()
    return [flag for flag in candidates if folded(flag.path) in variables]


def with_values(root: Node, flags: Iterable[Override]) -> Node:
    for flag in flags:
        if flag.is_bare:
            raise flag.node.error("it needs a value")
        root = _with_value(root, flag.path, flag.node)
    return root


def _with_value(node: Node, keys: Sequence[str], new: Node) -> Node:
    if not keys:
        return new
    if isinstance(node.value, list):
        items = [_with_value(item, keys[1:], new) if str(n) == keys[0] else item for n, item in enumerate(node.value)]
        return replace(node, value=items)
    if (key := node.key_for(keys[0])) is None:
        raise new.error("the file reaches this key through another reference: override the key that that one names")
    return replace(node, value={**node.children, key: _with_value(node.children[key], keys[1:], new)})


def recipe_paths(whole: View) -> list[Path]:
    """The paths of the file's blocks that hold a recipe."""
    paths = (_holder(dotted) for dotted in dialects.optimizer_blocks(whole))
    return [path for path in paths if path and not section_of(path[0])]


def for_section(flags: Iterable[Override], whole: View, section: str) -> list[Override]:
    """The flags that are meant for `section`, without its name in front."""
    chosen, others, kept = _holder(section), recipe_paths(whole), []
    for flag in flags:
        path = folded(flag.path)
        if chosen and not section_of(chosen[0]) and path[: len(chosen)] == chosen and len(path) > len(chosen):
            kept.append(flag._replace(path=flag.path[len(chosen) :]))
        elif not any(path[: len(other)] == other and len(path) > len(other) for other in others):
            kept.append(flag)
    return kept


def _holder(dotted: str) -> Path:
    path = folded(dotted.split("."))
    return path[:-1] if section_of(path[-1]) == "optimizer" else path
