"""Recognising whose file it is. Each dialect has `detect` and `read`, which gives the native sections."""

from __future__ import annotations

from typing import Any

from ..._errors import ConfigError, choose, fold, under
from ..catalog import Catalog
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

_SEARCH_DEPTH = 4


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
        if (own := view.get(name)) is not None and (name != "max_duration" or dialect not in _HAVE_MAX_DURATION):
            sections[name] = own if sections.get(name) is None else _joined(sections[name], own, name, dialect)
    return {name: section for name, section in sections.items() if section is not None}


def _joined(read: Any, own: Node, name: str, dialect: str) -> Node:
    """What the dialect gave for a section, with the keys that the file adds in our own form."""
    read = read.value if isinstance(read, Node) else read
    given = {key: value for key, value in read.items() if value} if isinstance(read, dict) else None
    if given is None or own.problem or not isinstance(own.value, dict) or any(map(own.key_for, given)):
        raise own.error(f"the file also sets this in {dialect}'s way: keep one of the two", name)
    return own.holding({**given, **own.children})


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
    if len(keys) > 1 or unread_keys(block, ()) == keys != []:
        raise block.error(
            f"the block holds {', '.join(keys[:6])}, and names no optimizer in a form that is recognised here. "
            "Write it as `optimizer: {adamw: {lr: ...}}`; `optim-hparams template adamw` lists the fields",
            "optimizer",
        )
