"""From a source and its overrides to the native sections."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from .._decode import as_list
from .._errors import ConfigError, fold, printable, unknown
from . import dialects
from .catalog import Catalog
from .dialects.view import View
from .document import load_file, with_parents
from .flags import parse_overrides
from .interpolation import Resolver
from .node import Node
from .objects import from_object
from .overrides import apply_overrides

Source = str | os.PathLike[str] | Mapping[Any, Any]


class Reading(NamedTuple):
    sections: Node
    whole: View  # for a trainer's own keys
    warning: str | None  # about settings that a recipe has no place for


def read(
    source: Source,
    overrides: Any,
    catalog: Catalog,
    section: str | None = None,
    dialect: str | None = None,
    ignore: Iterable[str] = (),
) -> Reading:
    flags = parse_overrides(overrides)
    if isinstance(source, Mapping):
        root = with_parents(from_object(source), catalog)
    elif isinstance(source, str | os.PathLike):
        root = load_file(Path(os.path.expanduser(source)), catalog)
    else:
        raise ConfigError(f"a recipe comes from a path or a mapping, not a {type(source).__name__}")
    whole = View(root, (), Resolver(root), catalog)
    view = _pick(whole, section) if section else whole
    ignored = set(map(fold, as_list(ignore if isinstance(ignore, str) else list(ignore))))
    view = view.showing({key: node for key, node in view.node.children.items() if fold(key) not in ignored})

    name = dialects.recognise(view, dialect)
    sections = apply_overrides(view.node.holding(dialects.read(name, view)), flags, catalog)
    if sections.find("optimizer") is None:
        raise dialects.missing_optimizer(view)
    # Native sections are resolved last, so that a reference to an overridden value follows the override.
    scope = replace(root, value={**root.children, **sections.children}) if name == "native" and not section else root
    sections = Resolver(scope).resolve(sections, view.path)
    listed = "; ".join(dict.fromkeys(view.not_carried))
    where = f"{root.place}: " if root.place else ""
    return Reading(sections, whole, printable(f"{where}not carried over from {name}: {listed}") if listed else None)


def _pick(view: View, section: str) -> View:
    """`section` may name the block that holds the optimizer, or the optimizer's own block."""
    parent = view
    for key in section.split("."):
        inner = view.inside(key)
        if inner is None:
            choices = dialects.optimizer_blocks(view) or view.node.children
            raise view.node.error(unknown("section", key, choices), *view.path)
        parent, view = view, inner
    if fold(view.path[-1]) in ("optimizer", "optimizers"):
        others = ("model", "parameters", "traininghyperparams")  # where readers look for further optimizers
        return parent.showing({key: node for key, node in parent.node.children.items() if fold(key) not in others})
    return parent.showing({"optimizer": view.whole()}) if dialects.is_optimizer_block(view.node, view.catalog) else view
