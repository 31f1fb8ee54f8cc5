"""DeepSpeed's JSON."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..._errors import fold
from ..node import Node
from .class_path import drop_torch_extras
from .view import View, norm_clip, take, with_defaults

_TELLTALE = ("zero_optimization", "train_micro_batch_size_per_gpu", "steps_per_print")
_HOW_IT_DIFFERS = {"lamb": "clamps its trust ratio", "muon": "also runs Adam on other parameters"}


def detect(view: View) -> bool:
    return view.has("optimizer", "type") or (not view.has("optimizer") and any(map(view.has, _TELLTALE)))


def read(view: View) -> dict[str, Any]:
    clip = norm_clip(_unless_auto(view.get("gradient_clipping")))
    if _has_settings_beside_type(view):
        return {"optimizer": _mmengine_optimizer(view), "clip": clip, "scheduler": view.native_schedule()}
    if not view.has("gradient_clipping") and not view.has("clip"):
        view.not_carried.append(
            "gradient_clipping is absent, so nothing is clipped here. DeepSpeed then clips at 1.0 since its 0.19.3"
        )
    return {"optimizer": _optimizer(view), "clip": clip, "scheduler": view.native_schedule()}


def _has_settings_beside_type(view: View) -> bool:
    """mmengine's and RT-DETR's files name a class of torch's under `type` too."""
    params = view.node.find("optimizer", "params")
    return view.has("optimizer", "lr") and (params is None or not isinstance(params.value, dict))


def _mmengine_optimizer(view: View) -> Node:
    block = view.settings("optimizer")
    named_at = take(block, "type") or view.node
    name = named_at.read(str, "optimizer", "type")
    key = view.catalog.key("optimizer", name)
    fields = set(map(fold, view.catalog.fields("optimizer", key) if key else block))
    view.not_carried.extend(f"optimizer.{other}" for other in block if fold(other) not in fields)
    return view.optimizer(name, named_at, {field: node for field, node in block.items() if fold(field) in fields})


def _unless_auto(node: Any) -> Any:
    if node is not None and node.value == "auto":
        return node.left_open('"auto" is filled in by the Hugging Face launcher, not by the file')
    return node


def _optimizer(view: View) -> Node:
    block = view.settings("optimizer")
    named_at = take(block, "type")
    if named_at is None:
        problem = "this DeepSpeed file has no optimizer, which is then built in Python. Pass --optimizer NAME"
        return replace(view.node.holding(""), problem=problem)
    view.not_carried.extend(f"optimizer.{key}" for key in block if fold(key) != "params")
    name = named_at.read(str, "optimizer", "type")
    settings = {key: _unless_auto(node) for key, node in view.settings("optimizer", "params").items()}

    def switch(key: str, default: bool) -> bool:
        node = take(settings, key)
        return default if node is None else node.read(bool, "optimizer", "params", key)

    if fold(name) in _HOW_IT_DIFFERS:
        problem = (
            f"DeepSpeed's {name} is not in the registry: unlike {fold(name)} there, it {_HOW_IT_DIFFERS[fold(name)]}"
        )
        return replace(named_at.holding({name: settings}), problem=problem)
    defaults: dict[str, Any] = {}
    if fold(name) in ("adam", "adamw"):
        corrects_at = view.get("optimizer", "params", "bias_correction")
        if not switch("bias_correction", True) and corrects_at:
            raise corrects_at.error(
                "false has no equivalent in torch or here", "optimizer", "params", "bias_correction"
            )
        is_torch, is_decoupled = switch("torch_adam", False), switch("adam_w_mode", True) or fold(name) == "adamw"
        name, defaults = (
            "adamw" if is_decoupled else "adam",
            {"weight_decay": 1e-2 if is_torch and is_decoupled else 0.0},
        )
    elif fold(name) == "lion":
        view.not_carried.append("the defaults of DeepSpeed's Lion")
    elif fold(name) == "radam":
        defaults = {"decoupled_weight_decay": False}
    name, settings = drop_torch_extras(name, settings)
    return view.optimizer(name, named_at, with_defaults(settings, defaults))
