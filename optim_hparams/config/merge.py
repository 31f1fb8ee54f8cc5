"""Laying one tree over another."""

from __future__ import annotations

from dataclasses import replace

from .._errors import fold
from .catalog import Catalog
from .node import Node

Path = tuple[str, ...]  # of folded keys

_CHOICES = ("optimizer", "optimizers", "scheduler", "schedulers")
_NAMING_KEYS = ("name", "type", "_target_", "_component_", "class_path")  # other dialects'
_SHORTHANDS = {("clip",): "threshold", ("paramgroups", "layerdecay"): "rate"}


def holds_rules(path: Path) -> bool:
    """Whether `path` leads to the group rules, whose keys are the user's own names and keep their spelling."""
    return path[-2:] == ("paramgroups", "rules")


def is_choice(path: Path) -> bool:
    """Whether what stands there is a name with settings under it."""
    return bool(path) and path[-1] in _CHOICES and not holds_rules(path[:-1])


def holds_settings(node: Node, kind: str, catalog: Catalog) -> bool:
    """Whether it has the settings of an optimizer or a schedule at the place where a name should stand above them."""
    if any(catalog.key(kind, key) for key in node.children):
        return False
    return len(node.children) > 1 or any(not isinstance(child.value, dict | None) for child in node.children.values())


def spelt_out(node: Node, path: Path) -> Node:
    """`clip: 1.0` as `clip: {threshold: 1.0}`, and so on."""
    if node.value is None or isinstance(node.value, dict | list):
        return node
    if path in _SHORTHANDS:
        return node.holding({_SHORTHANDS[path]: node})
    is_a_name = is_choice(path) and isinstance(node.value, str) and not node.problem
    return node.holding({node.value: {}}) if is_a_name else node


def _chosen(node: Node) -> str | None:
    """The name of the optimizer or schedule, if the node gives one."""
    for key in _NAMING_KEYS:
        if key in node.children:
            return fold(node.children[key].value)
    if len(node.children) == 1:
        ((name, settings),) = node.children.items()
        return fold(name) if isinstance(settings.value, dict | None) and name not in ("params", "init_args") else None
    return None


def _spelt_as(base: Node, over: Node, kind: str, catalog: Catalog) -> Node:
    """`base` under the name that `over` has, if the two are aliases."""
    if len(base.children) == len(over.children) == 1:
        ((old, settings),), (new,) = base.children.items(), over.children
        if fold(old) != fold(new) and catalog.key(kind, old) == catalog.key(kind, new) is not None:
            return replace(base, value={new: settings})
    return base


def merge(base: Node, over: Node, catalog: Catalog, path: Path = ()) -> Node:
    """Mappings merge deeply and `over` wins. Naming another optimizer or schedule replaces the first."""
    if is_choice(path):
        full_base, full_over = spelt_out(base, path), spelt_out(over, path)
        full_base = _spelt_as(full_base, full_over, path[-1].removesuffix("s"), catalog)
        name = _chosen(full_over)
        if (name is not None and name != _chosen(full_base)) or not (base.children or over.children):
            return over
        base, over = full_base, full_over
    elif isinstance(over.value, dict):
        base = spelt_out(base, path)
    if over.value is None and is_choice(path[:-1]) and base.children:  # `adamw:` with nothing under it
        return base
    if not (isinstance(base.value, dict) and isinstance(over.value, dict)):
        return over

    spelling = str if holds_rules(path) else fold
    merged, unmatched = dict(base.value), {spelling(key): key for key in base.value}
    for key, node in over.value.items():
        if (known := unmatched.pop(spelling(key), None)) is None:
            merged[key] = node
        else:
            merged[known] = merge(merged[known], node, catalog, (*path, fold(key)))
    return replace(over, value=merged, problem=over.problem or base.problem)
