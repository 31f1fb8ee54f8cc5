"""From a source and its overrides to the native sections."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from .._decode import as_list
from .._errors import ConfigError, fold, printable, unknown
from . import dialects
from .catalog import Catalog
from .dialects.view import View
from .document import load_file, with_parents
from .flags import Override, parse_overrides
from .interpolation import Resolver
from .node import Node
from .objects import from_object
from .overrides import apply_overrides, section_of
from .unread import unread_keys, value_ids

_MOST_LISTED = 30


class TrainingArguments(Protocol):
    """transformers' class, which is known here only by this method and by its name."""

    def to_dict(self) -> dict[str, Any]: ...


Source = str | os.PathLike[str] | Mapping[Any, Any] | TrainingArguments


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
    elif any(cls.__name__ == "TrainingArguments" for cls in type(source).__mro__):
        root, dialect = from_object(source.to_dict()), dialect or "transformers"
    else:
        raise ConfigError(f"a recipe comes from a path or a mapping, not a {type(source).__name__}")
    whole = View(root, (), Resolver(root), catalog, _lr_among(flags))
    view = _pick(whole, section) if section else whole
    ignored = set(map(fold, as_list(ignore if isinstance(ignore, str) else list(ignore))))
    for path in (tuple(dotted.split(".")) for dotted in ignored):
        view.mark_read(*path)
        whole.mark_read(*path)
    view = view.showing({key: node for key, node in view.node.children.items() if fold(key) not in ignored})

    name = dialects.recognise(view, dialect)
    written = view.node.holding(dialects.read(name, view))
    sections = apply_overrides(written, flags, catalog)
    if sections.find("optimizer") is None:
        raise dialects.missing_optimizer(view)
    # Native sections are resolved last, so that a reference to an overridden value follows the override.
    scope = replace(root, value={**root.children, **sections.children}) if name == "native" and not section else root
    resolver = Resolver(scope)
    resolved = resolver.resolve(sections, view.path)
    dialects.check_names_optimizer(resolved, catalog)

    followed = {tuple(map(fold, path)) for path in resolver.followed | whole.resolver.followed}
    read_paths = whole.read_paths | followed | (_passed_over(whole, section) if section else set())
    notes = [note for note in view.not_carried if fold(note.split()[0].rstrip(",:")) not in ignored]
    notes += unread_keys(root, read_paths, set(value_ids(written)))
    return Reading(resolved, whole, _warning(root, name, list(dict.fromkeys(notes))))


def _passed_over(whole: View, section: str) -> set[tuple[str, ...]]:
    """The optimizers that the user has chosen among, each with the block that holds it unless that is shared."""
    chosen, paths = tuple(fold(section).split(".")), set()
    for dotted in dialects.optimizer_blocks(whole):
        path = tuple(fold(dotted).split("."))
        has_own_block = path[-1] == "optimizer" and chosen[: len(path) - 1] != path[:-1]
        paths.add(path[:-1] if has_own_block else path)
    return paths


def _lr_among(flags: list[Override]) -> float | None:
    """Other tools give their lowest lr as a number, which becomes a share of the lr that is really used."""
    lr = None
    for flag in flags:
        if fold(flag.path[-1]) == "lr" and (len(flag.path) == 1 or section_of(flag.path[0]) == "optimizer"):
            with suppress(ConfigError):  # it is reported when the flag is applied
                lr = flag.node.read(float)
    return lr


def _warning(root: Node, dialect: str, notes: list[str]) -> str | None:
    if not notes:
        return None
    listed = "; ".join(notes[:_MOST_LISTED]) + f"; and {len(notes) - _MOST_LISTED} more" * (len(notes) > _MOST_LISTED)
    what = "not read" if dialect == "native" else f"not carried over from {dialect}"
    advice = "Set what you need in a recipe's own sections, and name the rest in `ignore`"
    return printable(f"{f'{root.place}: ' if root.place else ''}{what}: {listed}. {advice}")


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
