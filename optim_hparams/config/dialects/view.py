"""A part of a file, as a dialect's reader sees it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any

from ..._errors import fold
from ..catalog import Catalog
from ..interpolation import Resolver
from ..node import Node
from ..unread import is_off

_NO_THRESHOLD = re.compile(r"-\d*\.?\d+\.?|0(\.0*)?|\.?inf", re.IGNORECASE)


@dataclass(frozen=True)
class View:
    """A block of a file, as a dialect's reader sees it. It resolves references, and notes which keys have been read."""

    node: Node
    path: tuple[str, ...]
    resolver: Resolver
    catalog: Catalog
    lr_override: float | None = None
    has_optimizer_override: bool = False
    # These are shared by all views of a file.
    filled_in: dict[str, Any] = field(default_factory=dict)  # absent keys that have got a tool's default
    not_carried: list[str] = field(default_factory=list)
    read_paths: set[tuple[str, ...]] = field(default_factory=set)  # folded

    def mark_read(self, *path: str) -> None:
        """Whatever concerns optimisation and is not marked ends up in the warning."""
        self.read_paths.add(tuple(map(fold, (*self.path, *path))))

    def has(self, *path: str) -> bool:
        """Whether the key is set. This never raises, so it may look at parts of the file that are not ours."""
        return self.node.find(*path) is not None

    def showing(self, children: dict[str, Node]) -> View:
        return replace(self, node=replace(self.node, value=children))

    def child(self, name: str) -> Node | None:
        """Unresolved. Two spellings of the key are an error."""
        found = [node for key, node in self.node.children.items() if fold(key) == fold(name)]
        if len(found) > 1:
            raise found[1].error(f"duplicate key, first given at {found[0].place}", *self.path, name)
        return found[0] if found else None

    def inside(self, *path: str) -> View | None:
        if not path:
            return self
        if not self.has(path[0]):
            return None
        node, here = self.child(path[0]), (*self.path, self.node.key_for(path[0]) or path[0])
        assert node is not None
        inner = replace(
            self, node=self.resolver.resolve(node, here) if isinstance(node.value, str) else node, path=here
        )
        if path[1:] and inner.has(path[1]):
            inner.node.check(*here)
        return inner.inside(*path[1:])

    def whole(self) -> Node:
        self.mark_read()
        return self.resolver.resolve(self.node, self.path)

    def get(self, *path: str) -> Node | None:
        """The resolved node, or None if it is absent or null."""
        inner = self.inside(*path)
        node = inner.whole() if inner else None
        return node if node is not None and (node.value is not None or node.problem) else None

    def read(self, kind: Any, *path: str, default: Any = None) -> Any:
        node = self.get(*path)
        return default if node is None else node.read(kind, *self.path, *path)

    def get_or(self, default: Any, *path: str) -> Node:
        """The value, or else the tool's own default, which would be wrong for a file that only looks like its."""
        if (node := self.get(*path)) is None:
            self.filled_in[".".join(path)] = default
        return node or self.node.holding(default)

    def optimizer_name_or(self, default: str, key: str) -> Node:
        """The optimizer's name, with a warning where the tool's default is taken, which nobody would guess."""
        if (node := self.get(key)) is None and not self.has_optimizer_override:
            self.not_carried.append(f"{key} is absent, so the tool's default, {default}, was filled in")
        return node or self.node.holding(default)

    def unread_at_the_top(self) -> list[str]:
        touched = {path[len(self.path)] for path in self.read_paths if len(path) > len(self.path)}
        return [key for key in self.node.children if fold(key) not in touched]

    def settings(self, *path: str) -> dict[str, Node]:
        """A mapping's entries, resolved. An absent mapping has none."""
        node = self.get(*path)
        if node is not None and (node.problem or not isinstance(node.value, dict)):
            raise node.error(node.problem or "expected `key: value` pairs", *self.path, *path)
        return dict(node.children) if node else {}

    def note_if_set(self, *dotted_paths: str) -> None:
        """List settings about optimisation that a recipe has no place for, unless they are off."""
        for dotted in dotted_paths:
            node = self.node.find(*dotted.split("."))
            if node is not None and not is_off(dotted, node):
                self.not_carried.append(".".join((*self.path, dotted)))
                self.mark_read(*dotted.split("."))

    def native_schedule(self) -> Node | None:
        """A `scheduler` in our own form. Another tool's stays unread."""
        node = self.node.find("scheduler")
        first = node.value[0] if node and node.value and isinstance(node.value, list) else node
        names = [] if first is None else [first.value] if isinstance(first.value, str) else list(first.children)
        if len(names) == 1 and self.catalog.key("scheduler", names[0]):
            return self.get("scheduler")
        return None

    def optimizer(self, name: str, named_at: Node, settings: dict[str, Any], shown: str | None = None) -> Node:
        """The native `optimizer` section."""
        key = self.catalog.key("optimizer", name)
        if key is None:
            problem = f"{shown or name} is not in the registry: {self.catalog.miss(name)}. Pass --optimizer NAME"
            return refusal(named_at, named_at.problem or problem, {name: settings})
        return named_at.holding({key: settings})


def refusal(at: Node, problem: str, holding: Any = "") -> Node:
    """A section that raises `problem` unless an override replaces it, which may keep some of what it is `holding`."""
    return replace(at.holding(holding), problem=problem)


def take(settings: dict[str, Node], name: str) -> Node | None:
    """Remove and return the entry that spells `name`."""
    key = next((key for key in settings if fold(key) == fold(name)), None)
    return None if key is None else settings.pop(key)


def with_defaults(settings: dict[str, Node], defaults: dict[str, Any]) -> dict[str, Any]:
    """`settings`, plus the other tool's defaults for what they leave out."""
    given = set(map(fold, settings))
    return {**{key: value for key, value in defaults.items() if fold(key) not in given}, **settings}


def norm_clip(threshold: Node | None, kind: Node | str = "norm") -> Node | None:
    """The native `clip` section. Other tools turn clipping off with 0, a negative number or inf."""
    if threshold is None or _NO_THRESHOLD.fullmatch(str(threshold.value).strip()):
        return None
    return threshold.holding({"type": kind, "threshold": threshold})


def storage_for(view: View, shown: str, name: str, is_8bit: bool, is_paged: bool) -> dict[str, str] | None:
    """The native `kernel` section for another library's 8-bit or paged optimizer."""
    sets_dtype = view.has("kernel", "state_dtype")
    if is_8bit or is_paged:
        state = "kernel.state_dtype" if sets_dtype else "our own 8-bit state" if is_8bit else "fp32 state"
        paging = ", which is never paged out of the GPU (kernel.offload keeps it in host memory)" if is_paged else ""
        view.not_carried.append(f"{shown} becomes our {name} with {state}{paging}")
    return {"state_dtype": "8bit"} if is_8bit and not sets_dtype else None
