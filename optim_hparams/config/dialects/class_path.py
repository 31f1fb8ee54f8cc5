"""Blocks that name a class: Hydra's, torchtune's and LightningCLI's. The class is looked up by name, never imported."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..._errors import fold
from ...foreign.entry import Foreign
from ...foreign.table import by_class
from ..node import Node
from .view import View, norm_clip, storage_for, take, with_defaults

CLASS_KEYS = ("_target_", "_component_", "class_path")

_PLACES = (("optimizer",), ("model", "optimizer"), ("model", "init_args", "optimizer"))
_BOOKKEEPING = ("_partial_", "_convert_", "_recursive_")
# Packages whose classes behave as the registry's entries of the same name do.
_KNOWN_PACKAGES = ("", "torch", "torch_optimizer", "optim_hparams", "composer", "llmfoundry")


def _class_key(node: Node | None) -> str | None:
    return next((key for key in CLASS_KEYS if node is not None and key in node.children), None)


def _blocks(view: View) -> list[tuple[str, ...]]:
    nested: list[tuple[str, ...]] = [path for path in _PLACES if _class_key(view.node.find(*path))]
    key = _class_key(view.node)
    if nested or key is None or view.has("optimizer"):
        return nested
    name = str(view.node.children[key].value)
    return [()] if "optim" in name or view.has("lr") or view.catalog.key("optimizer", name.rpartition(".")[2]) else []


def detect(view: View) -> bool:
    return bool(_blocks(view))


def read(view: View) -> dict[str, Any]:
    blocks = _blocks(view)
    if view.has("optimizer") and blocks and blocks[0] != ("optimizer",):
        blocks.insert(0, ("optimizer",))
    if len(blocks) > 1:
        raise view.node.error(f"there are several optimizers: pick --section {' or '.join(map('.'.join, blocks))}")
    if not blocks:
        raise view.node.error(f"no optimizer block has any of {', '.join(CLASS_KEYS)}")
    view.note_if_set("optimizer_in_bwd")
    clip = norm_clip(view.get("clip_grad_norm", "max_norm") or view.get("clip_grad_norm"))
    if view.read(str | float, "clip_grad_norm", "norm_type", default=2) not in (2, "2", "2.0"):
        view.not_carried.append("clip_grad_norm.norm_type")
    if clip is None:
        kind = view.get("trainer", "gradient_clip_algorithm") or "norm"
        clip = norm_clip(view.get("trainer", "gradient_clip_val"), kind)
    optimizer, kernel = _optimizer(view, blocks[0])
    return {"optimizer": optimizer, "clip": clip, "scheduler": view.native_schedule(), "kernel": kernel}


def _optimizer(view: View, path: tuple[str, ...]) -> tuple[Node, dict[str, str] | None]:
    settings = {key: node for key, node in view.settings(*path).items() if key not in _BOOKKEEPING}
    named_at = settings.pop(_class_key(Node(settings)) or "")
    for holder in ("init_args", "dict_kwargs"):
        if take(settings, holder) is not None:
            settings.update(view.settings(*path, holder))
    dotted = named_at.read(str, *path)
    package, name = dotted.partition(".")[0] if "." in dotted else "", dotted.rpartition(".")[2]
    name, settings = drop_torch_extras(name, settings)
    key, kernel = view.catalog.key("optimizer", name), None
    is_registered = key is not None and view.catalog.source(key) == package
    if package not in _KNOWN_PACKAGES and not is_registered and (foreign := by_class(package, name)):
        kernel = _storage(view, dotted, foreign.key, settings)
        key, name, settings = foreign.key, foreign.key, _respelt(foreign, name, settings)
    defaults = {"decoupled_weight_decay": False} if key == "radam" and package in ("", "torch") else {}
    optimizer = view.optimizer(name, named_at, with_defaults(settings, defaults), shown=dotted)
    if key is not None and package == "torch_optimizer" and (view.catalog.source(key) == "torch" or key == "adafactor"):
        return replace(optimizer, problem=f"{dotted} is not the registry's {key}, which is torch's"), None
    if key is not None and package not in _KNOWN_PACKAGES and view.catalog.source(key) != package:
        view.not_carried.append(f"the defaults of {dotted}, which is read as {view.catalog.source(key)}'s {key}")
    return optimizer, kernel


def _storage(view: View, dotted: str, key: str, settings: dict[str, Node]) -> dict[str, str] | None:
    """bitsandbytes and torchao say how they hold their state in a class's name, or else in two arguments."""
    bits, paging = take(settings, "optim_bits"), take(settings, "is_paged")
    is_8bit = dotted.endswith(("8bit", "4bit", "Fp8")) or (bits is not None and bits.read(int, "optim_bits") == 8)
    is_paged = "Paged" in dotted or (paging is not None and paging.read(bool, "is_paged"))
    return storage_for(view, dotted, key, is_8bit, is_paged)


def _respelt(foreign: Foreign, name: str, settings: dict[str, Node]) -> dict[str, Any]:
    """A setting that we lack stays, to be refused, unless it is off."""
    off = [key for key, same in foreign.lacking.items() if key in settings and fold(settings[key].value) == fold(same)]
    renamed = {key: ours for key, ours in foreign.renamed.items() if ours != "clip"}  # a section, and no field
    fields = {renamed.get(key, key): node for key, node in settings.items() if key not in off}
    return with_defaults(fields, {"weight_decay": 0.0}) if foreign.key == "adamw" and "AdamW" not in name else fields


def drop_torch_extras(name: str, settings: dict[str, Node]) -> tuple[str, dict[str, Any]]:
    """Leave out torch's hints, and its arguments that are no fields while they are off."""
    for hint in ("params", "fused", "foreach"):
        take(settings, hint)
    for key in list(settings):
        if fold(key) in ("maximize", "capturable", "differentiable") and not settings[key].read(bool | None, key):
            del settings[key]
    if fold(name) == "adam" and (switch := take(settings, "decoupled_weight_decay")) and switch.read(bool, name):
        return "adamw", with_defaults(settings, {"weight_decay": 0.0})
    return name, settings
