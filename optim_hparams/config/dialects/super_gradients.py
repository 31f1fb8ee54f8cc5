"""super-gradients' training parameters, at the top or under `training_hyperparams`."""

from __future__ import annotations

import glob
import re
from typing import Any

from ..._errors import fold
from ..node import Node
from .view import View, norm_clip, take, with_defaults

HOUSE_DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {"weight_decay": 1e-4, "momentum": 0.9},
    "adam": {"weight_decay": 1e-4},
    "rmsprop": {"weight_decay": 1e-4, "momentum": 0.9},
    "rmsprop_tf": {"weight_decay": 1e-4, "momentum": 0.9},
}
ZERO_DECAY_FLAG = "zero_weight_decay_on_bias_and_bn"
DECOUPLED_DECAY_DIFFERS = (
    "super-gradients' decoupled_decay is not scaled by lr, and ours is, as in timm. "
    "Write a native recipe with weight_decay divided by lr"
)

_TELLTALE = ("optimizer_params", "initial_lr", ZERO_DECAY_FLAG)
_LEFT_BEHIND = (
    "lr_mode", "lr_schedule_function", "lr_warmup_epochs", "lr_warmup_steps", "lr_cooldown_epochs",
    "multiply_head_lr", "finetune", "ema",
)  # fmt: skip


def detect(view: View) -> bool:
    optimizer = view.node.find("optimizer")
    is_a_name = optimizer is None or not isinstance(optimizer.value, dict)
    return view.has("training_hyperparams") or (is_a_name and any(map(view.has, _TELLTALE)))


def read(outer: View) -> dict[str, Any]:
    view = outer.inside("training_hyperparams") or outer
    view.node.check(*view.path)
    view.note_if_set(*_LEFT_BEHIND)
    outer.note_if_set("pre_launch_callbacks_list")
    named_at = view.optimizer_name_or("SGD", "optimizer")
    name = named_at.read(str, *view.path, "optimizer")
    key = view.catalog.key("optimizer", name)
    settings = view.settings("optimizer_params")
    if key == "rmsprop_tf" and view.read(bool, "optimizer_params", "decoupled_decay"):
        raise (view.get("optimizer_params", "decoupled_decay") or view.node).error(
            DECOUPLED_DECAY_DIFFERS, "decoupled_decay"
        )

    defaults = dict(HOUSE_DEFAULTS.get(key or "", {}))
    is_split = view.read(bool, ZERO_DECAY_FLAG, default=False)
    if is_split:  # both groups then get a decay of their own, so the class's default never applies
        defaults.setdefault("weight_decay", 0.0)
    if key == "lamb":
        defaults = {"weight_decay": 0.01, "debias": True, **defaults}
        view.not_carried.append("its Lamb's own clipping and trust ratio (this lamb is torch-optimizer's)")

    take(settings, "lr")  # initial_lr replaces it there too
    settings["lr"], rules = _learning_rates(outer.get("lr") or view.get("initial_lr"), view.node)
    groups = {"no_decay": ["super_gradients"] if is_split else [], "rules": rules}
    return {
        "optimizer": view.optimizer(name, named_at, with_defaults(settings, defaults)),
        "param_groups": groups if is_split or rules else None,
        "clip": norm_clip(view.get("clip_grad_norm")),
    }


def _learning_rates(node: Node | None, file: Node) -> tuple[Node, dict[str, Node]]:
    """The base lr, and a rule for each prefix with its own. The first prefix that fits a name wins."""
    if node is None:
        return file.holding("").left_open("the file has no initial_lr: it is a template for other files"), {}
    if node.problem or not isinstance(node.value, dict):
        return node, {}
    rates = {prefix: rate for prefix, rate in node.children.items() if fold(prefix) != "default"}
    base = node.find("default")
    if base is None:
        raise node.error("a mapping of prefixes needs a `default`", "initial_lr")
    rules = {}
    for number, (prefix, rate) in enumerate(rates.items()):
        earlier = list(rates)[:number]
        if any(map(prefix.startswith, earlier)):
            continue
        taken = [other for other in earlier if other.startswith(prefix)]
        selector = {"regex": _none_of(taken) + re.escape(prefix)} if taken else {"match": glob.escape(prefix) + "*"}
        effect = {"freeze": True} if rate.read(float, "initial_lr", prefix) == 0 else {"lr": rate}
        rules[prefix] = rate.holding({**selector, **effect})
    if rates and base.read(float, "initial_lr", "default") == 0:
        rules["default"] = base.holding({"regex": _none_of(list(rates)), "freeze": True})
    return base, rules


def _none_of(prefixes: list[str]) -> str:
    return f"^(?!{'|'.join(map(re.escape, prefixes))})"
