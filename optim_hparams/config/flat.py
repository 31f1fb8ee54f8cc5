"""A recipe as dotted keys with plain scalars, for loggers' tables, and back."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .node import MAX_DEPTH, SECTIONS, TOO_DEEP, Node

UNSET = "null"  # for None where leaving the key out would mean something else

# A rule's name may hold dots, so it is found by what follows it.
_OF_A_RULE = re.compile(r"(param_groups)\.(rules)\.(.{0,999}?)\.((?:optimizer\.[^.]+\.)?[^.]+(?:\.\d+)?)", re.DOTALL)


def flattened(data: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """What is None or empty is left out, since TensorBoard takes neither."""
    if isinstance(data, dict | list):
        for key, item in data.items() if isinstance(data, dict) else enumerate(data):
            yield from flattened(item, (*path, str(key)))
    elif data is not None:
        yield ".".join(path), data


def nested(root: Node) -> Node:
    """`root`, with its sections put together again if they are flat."""
    if root.find("optimizer") is not None or not any(key.startswith("optimizer.") for key in root.children):
        return root
    tree: dict[str, Any] = {}
    for key, node in root.children.items():
        rule = _OF_A_RULE.fullmatch(key)
        *parents, last = [*rule.groups()[:3], *rule[4].split(".")] if rule else key.split(".")
        if not parents or parents[0] not in SECTIONS:
            parents, last = [], key
        if len(parents) > MAX_DEPTH:
            raise node.error(TOO_DEEP)
        holder: Any = tree
        for name in parents:
            holder = holder.setdefault(name, {}) if isinstance(holder, dict) else holder
        if not isinstance(holder, dict) or last in holder:
            raise node.error("this is given both whole and in parts", key)
        is_unset = parents and node.value == UNSET and last != "regex" and not last.isdigit()
        holder[last] = replace(node, value=None if is_unset else node.value, is_literal=True)
    return root.holding({key: _with_lists(value, key) for key, value in tree.items()})


def _with_lists(tree: Any, name: str) -> Any:
    if not isinstance(tree, dict):
        return tree
    items = {key: _with_lists(value, key) for key, value in tree.items()}
    numbers = list(map(str, range(len(items))))
    return [items[number] for number in numbers] if name != "rules" and set(items) == set(numbers) else items
