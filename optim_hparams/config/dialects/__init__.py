"""Recognising whose file it is. Each dialect has `detect` and `read`, which gives the native sections."""

from __future__ import annotations

from typing import Any

from ..._errors import ConfigError, choose, fold, under
from ..catalog import Catalog
from ..node import Node
from . import class_path, composer, deepspeed, llm_foundry, native, super_gradients
from .view import View

_READERS: dict[str, Any] = {
    "composer": composer,
    "llm-foundry": llm_foundry,
    "super-gradients": super_gradients,
    "hydra": class_path,
    "deepspeed": deepspeed,
}
_SAME_READER = {"torchtune": "hydra", "lightning-cli": "hydra"}
DIALECTS = ("native", *_READERS, *_SAME_READER)

_SEARCH_DEPTH = 4


def recognise(view: View, dialect: str | None) -> str:
    if dialect is not None:
        with under("dialect"):
            return choose("dialect", dialect, DIALECTS)
    found = [name for name, reader in _READERS.items() if reader.detect(view)]
    if len(found) > 1:
        raise view.node.error(f"the file could be in the dialect {' or '.join(found)}: settle it with --dialect")
    return found[0] if found else "native"


def read(dialect: str, view: View) -> dict[str, Any]:
    if dialect == "native":
        return native.read(view)
    sections = _READERS[_SAME_READER.get(dialect, dialect)].read(view)
    # Our own sections may be added to another tool's file.
    for name in ("param_groups", "clip", "kernel", "max_duration"):
        if (own := view.get(name)) is not None and (name != "max_duration" or name not in sections):
            if sections.get(name) is not None:
                raise own.error(f"the file also sets this in {dialect}'s way: keep one of the two", name)
            sections[name] = own
    return {name: section for name, section in sections.items() if section is not None}


def is_optimizer_block(node: Node, catalog: Catalog) -> bool:
    """Whether the node itself describes one optimizer, in any dialect."""
    naming = (node.children.get(key) for key in ("name", "type", *class_path.CLASS_KEYS))
    names = [child.value for child in naming if child] + list(node.children) * (len(node.children) == 1)
    return any(isinstance(name, str) and catalog.key("optimizer", name.rpartition(".")[2]) for name in names)


def optimizer_blocks(view: View) -> list[str]:
    """The dotted paths of what looks like an optimizer."""
    found, level = [], {"": view.node}
    for _ in range(_SEARCH_DEPTH):
        level = {f"{path}.{key}": child for path, node in level.items() for key, child in node.children.items()}
        for path, node in list(level.items()):
            if fold(path.rpartition(".")[2]) == "optimizer" or is_optimizer_block(node, view.catalog):
                found.append(path[1:])
                del level[path]
    return found[:10]


def missing_optimizer(view: View) -> ConfigError:
    if blocks := optimizer_blocks(view):
        return view.node.error(f"there is no `optimizer` at the top: pick a block with --section {' or '.join(blocks)}")
    return view.node.error("there is no `optimizer` section: add one, such as `optimizer: adamw`, or pass --optimizer")
