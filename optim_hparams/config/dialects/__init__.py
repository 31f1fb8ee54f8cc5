"""Recognising whose file it is. Each dialect has `detect` and `read`, which gives the native sections."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

from ..._errors import ConfigError, choose, fold, under
from ..catalog import Catalog
from ..merge import holds_settings
from ..node import Node
from ..unread import unread_keys
from . import class_path, composer, deepspeed, llm_foundry, native, super_gradients, timm, torchtitan, transformers
from .view import View

_READERS: dict[str, Any] = {
    "composer": composer,
    "llm-foundry": llm_foundry,
    "super-gradients": super_gradients,
    "hydra": class_path,
    "deepspeed": deepspeed,
    "transformers": transformers,
    "torchtitan": torchtitan,
    "timm": timm,
}
# A file that another reader recognises too is that one's, as it was before these existed.
_YIELDING = ("transformers", "timm")
_HAVE_MAX_DURATION = ("composer", "llm-foundry")  # as a key of their own
_SAME_READER = {"torchtune": "hydra", "lightning-cli": "hydra"}
DIALECTS = ("native", *_READERS, *_SAME_READER)

_SEARCH_DEPTH, _MOST_SEARCHED = 4, 2000  # blocks at each depth


def recognise(view: View, dialect: str | None) -> str:
    if dialect is not None:
        with under("dialect"):
            return choose("dialect", dialect, DIALECTS)
    found = [name for name, reader in _READERS.items() if reader.detect(view)]
    found = ["torchtitan"] if "torchtitan" in found else [name for name in found if name not in _YIELDING] or found
    if len(found) > 1:
        raise view.node.error(f"the file could be in the dialect {' or '.join(found)}: settle it with --dialect")
    return found[0] if found else "native"


def read(dialect: str, view: View) -> dict[str, Any]:
    if dialect == "native":
        return native.read(view)
    sections = _READERS[_SAME_READER.get(dialect, dialect)].read(view)
    # Our own sections may be added to another tool's file.
    for name in ("param_groups", "clip", "kernel", "max_duration"):
        if (section := view.get(name)) is not None and (name != "max_duration" or dialect not in _HAVE_MAX_DURATION):
            sections[name] = section if sections.get(name) is None else _joined(sections[name], section, name, dialect)
    return {name: section for name, section in sections.items() if section is not None}


def doubt(dialect: str, view: View) -> str | None:
    """A warning that says whose defaults `read` has filled in, if the file may be another tool's."""
    is_certain = getattr(_READERS.get(dialect), "is_certain", None)
    if not view.filled_in or is_certain is None or is_certain(view):
        return None
    filled = ", ".join(f"{key} {value}" for key, value in view.filled_in.items())
    return (
        f"the file was taken for one of {dialect}, whose defaults were filled in: {filled}. If it is another tool's, "
        f"write those keys out. If not, say so with --dialect {dialect}"
    )


def _joined(read: Any, native: Node, name: str, dialect: str) -> Node:
    """What the dialect gave for a section, with the keys that the file adds in our own form."""
    read = read.value if isinstance(read, Node) else read
    given = {key: value for key, value in read.items() if value} if isinstance(read, dict) else None
    if given and "rules" in given and (added := native.find("rules")) is not None and not added.problem:
        key = native.key_for("rules")  # the file's own come last, so that they win
        theirs = given.pop("rules")
        if isinstance(added.value, dict):  # anything else stays as it is, to be refused
            native = native.holding({**native.children, key: {**theirs, **added.children}})
    if given is None or native.problem or not isinstance(native.value, dict) or any(map(native.key_for, given)):
        raise native.error(f"the file also sets this in {dialect}'s way: keep one of the two", name)
    return native.holding({**given, **native.children})


def is_optimizer_block(node: Node, catalog: Catalog) -> bool:
    """Whether the node itself describes one optimizer, in any dialect."""
    naming = (node.children.get(key) for key in ("name", "type", *class_path.CLASS_KEYS))
    names = [child.value for child in naming if child] + list(node.children) * (len(node.children) == 1)
    return any(isinstance(name, str) and catalog.key("optimizer", name.rpartition(".")[2]) for name in names)


def optimizer_blocks(view: View) -> list[str]:
    """The dotted paths of what looks like an optimizer, or like a flat file of another tool's."""
    found, level = [], {"": view.node}
    for _ in range(_SEARCH_DEPTH):
        inner = ((f"{path}.{key}", child) for path, node in level.items() for key, child in node.entries.items())
        level = dict(itertools.islice(((path, node) for path, node in inner if _may_hold(path, node)), _MOST_SEARCHED))
        for path, node in list(level.items()):
            is_flat = any(_READERS[name].detect(replace(view, node=node)) for name in _YIELDING)
            if fold(path.rpartition(".")[2]) == "optimizer" or is_optimizer_block(node, view.catalog) or is_flat:
                found.append(path[1:])
                del level[path]
    return found[:10]


def _may_hold(path: str, node: Node) -> bool:
    return bool(node.entries) or fold(path.rpartition(".")[2]) == "optimizer"


def missing_optimizer(view: View, sections: str) -> ConfigError:
    """`sections` names those that would load."""
    if sections:
        return view.node.error(f"there is no `optimizer` at the top: pick a block with --section {sections}")
    if settings := unread_keys(view.node, view.read_paths):
        return view.node.error(
            f"the file sets {', '.join(settings[:8])}, but in no form that is recognised here. Write them in a recipe "
            "of our own, which `optim-hparams template adamw` starts, or name the file's tool with --dialect"
        )
    return view.node.error("there is no `optimizer` section: add one, such as `optimizer: adamw`, or pass --optimizer")


def check_names_optimizer(sections: Node, catalog: Catalog) -> None:
    """A block of another tool's settings would otherwise be taken for unknown optimizers."""
    block = sections.children["optimizer"]
    keys = list(block.children)
    if block.problem or any(catalog.key("optimizer", key) for key in keys):
        return
    if "params" in keys:
        raise block.error("DeepSpeed's block names its optimizer under `type`, and this has none", "optimizer")
    if holds_settings(block, "optimizer", catalog):
        names = (catalog.key("optimizer", child.value) for child in block.children.values() if not child.entries)
        name = next(filter(None, names), "adamw")
        raise block.error(
            f"the block holds {', '.join(keys[:6])}, and names no optimizer in a form that is recognised here. "
            f"Pass --optimizer {name}, or write it as `optimizer: {{{name}: {{lr: ...}}}}`; "
            f"`optim-hparams template {name}` lists the fields",
            "optimizer",
        )


def check_names_schedules(sections: Node, catalog: Catalog) -> None:
    """Refuse a `scheduler` section that is another tool's, such as a list of classes."""
    section = sections.children.get("scheduler", Node(None))
    for block in section.value if isinstance(section.value, list) else [section]:
        if not block.problem and holds_settings(block, "scheduler", catalog):
            raise block.error(
                f"the block holds {', '.join(list(block.children)[:6])}, and names no schedule in a form that is "
                "recognised here. Pass --scheduler cosine_decay or another of ours, or name `scheduler` in `ignore`",
                "scheduler",
            )
