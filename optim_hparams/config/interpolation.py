"""`${a.b}`, which stands for a key of the same file, or for arithmetic. Resolvers such as `${oc.env:X}` never run."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from .._decode import decode
from .._errors import ConfigError, Key, brief, fold
from .._nested import map_leaves
from .arithmetic import ExpressionError, compute, is_arithmetic
from .node import MAX_DEPTH, TOO_DEEP, Node

Path = tuple[Key, ...]

_REFERENCE = re.compile(r"(?<!\\)(\\*)\$\{(?:([^{}]*)\})?")
_OPENING = re.compile(r"(?<!\\)(\\*)\$\{")
_MOST_COPIED = 100_000  # values and characters, so that references cannot blow a small file up


def escape(data: Any) -> Any:
    """`data` with its text protected from being read as a reference, in OmegaConf's way."""
    return map_leaves(lambda leaf: _OPENING.sub(r"\1\1\\${", leaf) if isinstance(leaf, str) else leaf, data)


class _UnresolvedError(Exception):
    pass


class _NoSuchKeyError(_UnresolvedError):
    pass


class Resolver:
    """Replaces references. With `only_follows` it just notes the keys they read, and goes on past unset ones."""

    def __init__(self, root: Node, only_follows: bool = False) -> None:
        self._root, self._only_follows = root, only_follows
        self._copied = 0
        self._spellings: dict[int, tuple[Node, dict[str, str]]] = {}
        self._scalars: dict[Path, Node] = {}  # so that each is computed once, however often it is read
        self.followed: set[Path] = set()  # the keys that references have led to

    def _key_for(self, node: Node, name: Key) -> str | None:
        """`node.key_for(name)`, without searching a large mapping again for each reference."""
        if name in node.children:
            return str(name)
        if id(node) not in self._spellings:
            self._spellings[id(node)] = node, {fold(key): key for key in reversed(node.children)}
        return self._spellings[id(node)][1].get(fold(name))

    def resolve(self, node: Node, path: Path, following: tuple[Path, ...] = ()) -> Node:
        """`node`, which is at `path`, with its references replaced. One that fails becomes the value's problem."""
        if following:
            self._spend(1, node)
        if len(path) + len(following) > 2 * MAX_DEPTH:
            return replace(node, value="", problem=TOO_DEEP)
        if isinstance(node.value, dict):
            return replace(node, value={k: self.resolve(v, (*path, k), following) for k, v in node.value.items()})
        if isinstance(node.value, list):
            return replace(node, value=[self.resolve(v, (*path, i), following) for i, v in enumerate(node.value)])
        if node.is_literal or node.problem or not isinstance(node.value, str) or "${" not in node.value:
            return node
        try:
            return replace(self._substitute(node, path, following), place=node.place, is_literal=True)
        except _UnresolvedError as error:
            return replace(node.left_open(str(error)), is_literal=True)

    def _substitute(self, node: Node, path: Path, following: tuple[Path, ...]) -> Node:
        whole = _REFERENCE.fullmatch(node.value)
        if whole and not whole[1]:
            return self._follow(whole, path, following)

        def text_of(match: re.Match[str]) -> str:
            slashes = "\\" * (len(match[1]) // 2)
            if len(match[1]) % 2:
                return slashes + "${"
            target = self._follow(match, path, following)
            if target.problem or isinstance(target.value, dict | list):
                raise _UnresolvedError(target.problem or f"{brief(match[0])} is not a single value")
            self._spend(len(str(target.value)), node)
            return slashes + str(target.value)

        # An escaped `${` ends its match at once, so that what follows it is read afresh.
        pieces, position = [], 0
        while match := _REFERENCE.search(node.value, position):
            pieces += [node.value[position : match.start()], text_of(match)]
            position = match.end(1) + 2 if len(match[1]) % 2 else match.end()
        return Node("".join(pieces) + node.value[position:])

    def _follow(self, match: re.Match[str], path: Path, following: tuple[Path, ...]) -> Node:
        name = (match[2] or "").strip()
        if not name or ":" in name:
            raise _UnresolvedError(
                f"the interpolation {brief(match.string)} is no plain key, and resolvers are not run"
            )
        if path in following or len(following) >= MAX_DEPTH:
            raise _UnresolvedError(
                f"the interpolation ${{{name}}} goes round in a cycle, or through over {MAX_DEPTH} keys"
            )
        try:
            return self._look_up(name, path, following, keeps_hyphens=is_arithmetic(name))
        except _NoSuchKeyError:
            if not is_arithmetic(name):
                raise

        def is_key(key: str) -> bool:
            with suppress(_NoSuchKeyError):
                return self._look_up(key, path, following, keeps_hyphens=True) is not None
            return False

        try:
            return Node(compute(name, lambda key: self._number(key, path, following), is_key))
        except ExpressionError as error:
            if not name.startswith("-"):  # `${weight-decay}` is no subtraction, and means `weight_decay`
                with suppress(_NoSuchKeyError):
                    return self._look_up(name, path, following)
            raise _UnresolvedError(f"the expression {brief(f'${{{name}}}')} {error}") from None

    def _number(self, key: str, path: Path, following: tuple[Path, ...]) -> float:
        try:
            node = self._look_up(key, path, following)
        except _NoSuchKeyError:
            raise ExpressionError(f"reads {key}, which is not a key in this file") from None
        if node.problem and not self._only_follows:
            raise _UnresolvedError(node.problem)
        try:
            return float(decode(node.plain(), float))
        except ConfigError as error:
            if self._only_follows:
                return 1.0
            raise ExpressionError(f"reads {key}: {error.problem}") from None

    def _look_up(self, name: str, path: Path, following: tuple[Path, ...], keeps_hyphens: bool = False) -> Node:
        dots = len(name) - len(name.lstrip("."))
        target: Path = (*(path[:-dots] if dots else ()), *re.findall(r"[^.\[\]]+", name))
        if not dots and target and path[:1] == ("parameters",) and self._key_for(self._root, target[0]) is None:
            target = ("parameters", *target)  # a launcher hands that block to llm-foundry as a file of its own
        node = self._root
        for depth, key in enumerate(target):
            if isinstance(node.value, str):  # the way leads through another reference
                node = self.resolve(node, target[:depth], (*following, path))
            if node.problem:
                return node
            if isinstance(node.value, list) and re.fullmatch(r"[0-9]{1,9}", str(key)) and int(key) < len(node.value):
                node = node.value[int(key)]
            elif (spelt := self._key_for(node, key)) is not None and not (
                keeps_hyphens and spelt.count("-") != str(key).count("-")
            ):
                node = node.children[spelt]
            else:
                raise _NoSuchKeyError(f"the interpolation ${{{name}}} names a key that is not in this file")
        self.followed.add(target)
        if target not in self._scalars:
            node = self.resolve(node, target, (*following, path))
            if node.problem or isinstance(node.value, dict | list):
                return node
            self._scalars[target] = node
        return self._scalars[target]

    def _spend(self, amount: int, node: Node) -> None:
        self._copied += amount
        if self._copied > _MOST_COPIED:
            raise ConfigError(f"the interpolations expand beyond the limit of {_MOST_COPIED:,}", place=node.place)
