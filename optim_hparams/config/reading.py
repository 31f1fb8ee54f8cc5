"""From a source and its overrides to the native sections."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from .._decode import as_list
from .._errors import ConfigError, fold, printable, unknown
from . import dialects, variables
from .catalog import Catalog
from .dialects.view import View
from .document import load_file, with_parents
from .flags import Override, parse_overrides
from .flat import nested
from .formats import parse_mapping
from .interpolation import Resolver
from .node import SEARCH, Node
from .objects import from_object
from .overrides import BETA_FLAGS, apply_overrides, field_set_by, section_of
from .unread import unread_keys, value_ids

_MOST_LISTED = 30
_YAML_TEXT = re.compile(r"\n|^\s*\{|^\w+: ")  # as against the name of a file


class TrainingArguments(Protocol):
    """transformers' class, which is known here only by this method and by its name."""

    def to_dict(self) -> dict[str, Any]: ...


Source = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Mapping[Any, Any] | TrainingArguments


class ParsedSource(NamedTuple):
    """A source that has been read and overridden, and is ready to become a recipe."""

    sections: Node
    whole: View  # for a trainer's own keys
    warning: str | None  # about settings that a recipe has no place for


def read(
    source: Source | Node,
    overrides: Any,
    catalog: Catalog,
    section: str | None = None,
    dialect: str | None = None,
    ignore: Iterable[str] = (),
) -> ParsedSource:
    flags, root = parse_overrides(overrides), root_of(source, catalog)
    if dialect is None and _is_training_arguments(source):
        dialect = "transformers"
    ignored = set(map(fold, as_list(ignore if isinstance(ignore, str) else list(ignore)))) | {SEARCH}

    def attempt(of_variables: list[Override]) -> ParsedSource:
        others = [flag for flag in flags if not any(flag is taken for taken in of_variables)]
        return _read(variables.with_values(root, of_variables), others, catalog, section, dialect, ignored)

    # A name that means a field of the optimizer goes on meaning that. Which optimizer it is shows only on reading.
    if candidates := variables.of_variables(flags, root):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they come again below
            fields = _fields_of(attempt(candidates).sections.children["optimizer"], catalog)
        candidates = [flag for flag in candidates if fold(flag.path[0]) not in fields]
    return attempt(candidates)


def leading_keys(source: Source, catalog: Catalog) -> set[str]:
    """What an override may begin with in this file, besides a section or a field."""
    root = root_of(source, catalog)
    paths = *variables.variables_of(root), *variables.recipe_paths(View(root, (), Resolver(root), catalog))
    return {path[0] for path in paths}


def _is_training_arguments(source: object) -> bool:
    return any(cls.__name__ == "TrainingArguments" for cls in type(source).__mro__)


def root_of(source: Any, catalog: Catalog) -> Node:
    if isinstance(source, Node):
        return source
    if isinstance(source, list | tuple) and all(isinstance(file, str | os.PathLike) for file in source):
        source = {"inherits": list(map(os.fspath, source))}
    if isinstance(source, Mapping):
        return nested(with_parents(from_object(source), catalog))
    if isinstance(source, str) and _YAML_TEXT.search(source) and not os.path.exists(source):
        return nested(with_parents(parse_mapping(source, Path("<text>")), catalog))
    if isinstance(source, str | os.PathLike):
        return nested(load_file(Path(os.path.expanduser(source)), catalog))
    if _is_training_arguments(source):
        return from_object(source.to_dict())
    raise ConfigError(
        f"a recipe comes from a path, a list of paths, YAML text or a mapping, not a {type(source).__name__}"
    )


def resolved(root: Node, section: Node) -> Node:
    """A top-level section, with its references replaced by their values."""
    return Resolver(root).resolve(section, (SEARCH,))


def _fields_of(optimizer: Node, catalog: Catalog) -> set[str]:
    name = catalog.key("optimizer", optimizer.chosen_name)
    fields = set(map(fold, catalog.fields("optimizer", name))) if name else set()
    return fields | set(BETA_FLAGS) if "betas" in fields else fields


def _read(
    root: Node,
    flags: list[Override],
    catalog: Catalog,
    section: str | None,
    dialect: str | None,
    ignored: set[str],
    advises: bool = True,
) -> ParsedSource:
    whole = View(root, (), Resolver(root), catalog)
    flags = variables.for_section(flags, whole, section) if section else flags
    names_optimizer = any(len(flag.path) == 1 and section_of(flag.path[0]) == "optimizer" for flag in flags)
    whole = replace(whole, lr_override=_lr_among(flags), has_optimizer_override=names_optimizer)
    view = _pick(whole, section) if section else whole
    for path in (tuple(dotted.split(".")) for dotted in ignored):
        view.mark_read(*path)
        whole.mark_read(*path)
    view = view.showing({key: node for key, node in view.node.children.items() if fold(key) not in ignored})

    name = dialects.recognise(view, dialect)
    written = view.node.holding(dialects.read(name, view))
    sections = apply_overrides(written, flags, catalog)
    if sections.find("optimizer") is None:
        blocks = [".".join((*view.path, path)) for path in dialects.optimizer_blocks(view)] if advises else []
        raise dialects.missing_optimizer(view, _sections_that_load(root, flags, catalog, blocks, ignored))
    # Native sections are resolved last, so that a reference to an overridden value follows the override.
    scope = replace(root, value={**root.children, **sections.children}) if name == "native" and not section else root
    resolver = Resolver(scope)
    resolved = resolver.resolve(sections, view.path)
    dialects.check_names_optimizer(resolved, catalog)
    dialects.check_names_schedules(resolved, catalog)

    followed = {tuple(map(fold, path)) for path in resolver.followed | whole.resolver.followed}
    read_paths = whole.read_paths | followed | (_passed_over(whole, section) if section else set())
    notes = [note for note in view.not_carried if fold(note.split()[0].rstrip(",:")) not in ignored]
    notes += unread_keys(root, read_paths, set(value_ids(written)))
    doubt = dialects.doubt(name, view) if dialect is None else None
    warning = ". Also, ".join(filter(None, (_not_carried(name, list(dict.fromkeys(notes))), doubt)))
    return ParsedSource(
        resolved, whole, printable(f"{root.place}: {warning}" if root.place else warning) if warning else None
    )


def _sections_that_load(
    root: Node, flags: list[Override], catalog: Catalog, blocks: list[str], ignored: set[str]
) -> str:
    """The advice on which block to pick. Each has been tried, so that following it leads to no other refusal."""
    if loading := [block for block in blocks if _loads(root, flags, catalog, block, ignored)]:
        return " or ".join(loading)
    loading = [block for block in blocks if _loads(root, flags, catalog, block, ignored | {"scheduler"})]
    return f"{' or '.join(loading)}, and name its `scheduler`, which is another tool's, in `ignore`" if loading else ""


def _loads(root: Node, flags: list[Override], catalog: Catalog, section: str, ignored: set[str]) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            chosen = _read(root, flags, catalog, section, None, ignored, advises=False).sections.children["optimizer"]
    except ConfigError:
        return False
    return chosen.problem is None and catalog.key("optimizer", chosen.chosen_name) is not None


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
        if field_set_by(flag) == "lr":
            with suppress(ConfigError):  # it is reported when the flag is applied
                lr = flag.node.read(float)
    return lr


def _not_carried(dialect: str, notes: list[str]) -> str | None:
    if not notes:
        return None
    listed = "; ".join(notes[:_MOST_LISTED])
    if len(notes) > _MOST_LISTED:
        listed += f"; and {len(notes) - _MOST_LISTED} more"
    what = "not read" if dialect == "native" else f"not carried over from {dialect}"
    advice = "Set what you need in a recipe's own sections, and name the rest in `ignore`"
    return f"{what}: {listed}. {advice}"


def _pick(view: View, section: str) -> View:
    """`section` may name the block that holds the optimizer, or the optimizer's own block."""
    parent = view
    for key in section.split("."):
        item = view.node.entries.get(key) if isinstance(view.node.value, list) else None
        inner = view.inside(key) if item is None else replace(view, node=item, path=(*view.path, key))
        if inner is None:
            choices = dialects.optimizer_blocks(view) or view.node.entries
            raise view.node.error(unknown("section", key, choices), *view.path)
        parent, view = view, inner
    if fold(view.path[-1]) in ("optimizer", "optimizers"):
        others = ("model", "parameters", "traininghyperparams")  # where readers look for further optimizers
        return parent.showing({key: node for key, node in parent.node.children.items() if fold(key) not in others})
    return parent.showing({"optimizer": view.whole()}) if dialects.is_optimizer_block(view.node, view.catalog) else view
