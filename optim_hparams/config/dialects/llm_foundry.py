"""llm-foundry: `name:` beside the arguments, perhaps all under `parameters:`."""

from __future__ import annotations

from typing import Any

from ..node import Node
from . import composer
from .view import View, take

_FIRST_NAME = {"first_name_only": True}  # it sees a tied weight only under the name that it was first given


def detect(view: View) -> bool:
    block = view.node.find("optimizer")
    if block is not None and "_name" in block.children and any(key.startswith("adam_") for key in block.children):
        return False  # fairseq's, whose `_name` is another spelling of `name`
    return view.has("optimizer", "name") or view.has("parameters", "optimizer", "name")


def read(view: View) -> dict[str, Any]:
    if view.has("parameters", "optimizer"):
        if view.has("optimizer"):
            raise view.node.error("there are two optimizers: pick --section parameters, or `ignore` that key")
        view = view.inside("parameters") or view
    name, named_at, settings = _named_block(view, "optimizer")
    rules = _rules(take(settings, "disable_grad"), take(settings, "param_groups"))
    schedules = []
    if view.get("scheduler") is not None:
        schedule, schedule_at, arguments = _named_block(view, "scheduler")
        schedules.append((schedule, schedule_at.holding(arguments)))
    return {
        "optimizer": view.optimizer(name, named_at, settings),
        "param_groups": {"rules": rules} if rules else None,
        **composer.read_shared(view, schedules),
    }


def _named_block(view: View, key: str) -> tuple[str, Node, dict[str, Node]]:
    settings = view.settings(key)
    named_at = take(settings, "name")
    if named_at is None:
        raise (view.get(key) or view.node).error("llm-foundry's block has a `name`, and this has none", key)
    return named_at.read(str, key, "name"), named_at, settings


def _rules(frozen: Node | None, groups: Node | None) -> dict[str, Node]:
    rules = {}
    earlier: list[str] = []
    if groups is not None and (groups.problem or not isinstance(groups.value, list | None)):
        raise groups.error(groups.problem or "expected a list of groups", "optimizer", "param_groups")
    for number, group in enumerate((groups and groups.value) or ()):
        group.check("optimizer", "param_groups", number)
        settings = dict(group.children)
        pattern = take(settings, "param_str_match")
        if pattern is None:
            raise group.error("each group needs a param_str_match", "optimizer", "param_groups", number)
        regex = pattern.read(str, "optimizer", "param_groups", number)
        # There the first match wins, while all of our rules apply; so each leaves out the earlier ones' matches.
        exclusive = f"^(?!.*(?:{'|'.join(earlier)})).*(?:{regex})" if earlier else regex
        rules[f"group_{number}"] = group.holding({"regex": pattern.holding(exclusive), **_FIRST_NAME, **settings})
        earlier.append(regex)
    for number, regex in enumerate(frozen.read(list[str], "optimizer", "disable_grad") if frozen else ()):
        assert frozen is not None
        rules[f"disable_grad_{number}"] = frozen.holding({"regex": regex, **_FIRST_NAME, "freeze": True})
    return rules
