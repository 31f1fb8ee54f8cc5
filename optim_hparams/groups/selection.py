"""Which parameters a rule or a glob reaches. One that reaches none is an error."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from .._errors import ConfigError, brief
from .inventory import Entry, Inventory, class_names
from .kinds import globs_to_regex
from .roles import kinds_of
from .spec import RuleSpec

_MOST_PARTS = 12


def _nothing_matches(key: str, pattern: object, candidates: Iterable[str]) -> ConfigError:
    wanted = re.sub(r"[*?^$\\]", "", str(pattern))[:200]
    candidates = list(dict.fromkeys(candidates))
    near = [name for name in candidates if wanted in name][:3] or difflib.get_close_matches(wanted, candidates, 3, 0)
    is_plain_glob = key in ("match", "exclude", "split") and "*" not in str(pattern)
    hint = " (a glob must match the whole name)" if is_plain_glob else ""
    problem = f"{brief(pattern)} matches no parameter{hint}. Nearest: {', '.join(near)}"
    parts = list(dict.fromkeys(name.partition(".")[0] for name in candidates if "." in name))
    if parts and key != "regex" and wanted.partition(".")[0] not in ("", *parts):
        problem += f". The model's parts: {', '.join(parts[:_MOST_PARTS])}{', ...' * (len(parts) > _MOST_PARTS)}"
    return ConfigError(problem, [key] if key else [])


def _names(entries: Sequence[Entry]) -> Iterable[str]:
    return (alias.name for entry in entries for alias in entry.aliases)


def by_glob(entries: Sequence[Entry], globs: Sequence[str], key: str = "match") -> set[Entry]:
    found: set[Entry] = set()
    for glob in globs:
        matches = globs_to_regex([glob]).match
        hits = {entry for entry in entries for alias in entry.aliases if matches(alias.name)}
        if not hits:
            raise _nothing_matches(key, glob, _names(entries))
        found |= hits
    return found


def _by_regex(entries: Sequence[Entry], regex: str) -> set[Entry]:
    search = re.compile(regex).search
    hits = {entry for entry in entries for alias in entry.aliases if search(alias.name)}
    if not hits:
        raise _nothing_matches("regex", regex, _names(entries))
    return hits


def _by_type(entries: Sequence[Entry], types: Sequence[str]) -> set[Entry]:
    """Base classes count, since sharding and parametrizing give a module a new class."""
    owners = {type(alias.owner): alias.owner for entry in entries for alias in entry.aliases}
    names = {cls: class_names(owner) for cls, owner in owners.items()}
    for wanted in types:
        if not any(wanted in bases for bases in names.values()):
            raise _nothing_matches("type", wanted, (bases[0] for bases in names.values()))
    classes = {cls for cls, bases in names.items() if not set(types).isdisjoint(bases)}
    return {entry for entry in entries for alias in entry.aliases if type(alias.owner) in classes}


def _by_kind(kinds: Mapping[Entry, set[str]], wanted: Sequence[str]) -> set[Entry]:
    if found := {entry for entry, its_kinds in kinds.items() if its_kinds.intersection(wanted)}:
        return found
    raise ConfigError(f"the model has no parameter of the kind {' or '.join(wanted)}", ["kind"])


def _by_ndim(entries: Sequence[Entry], ndims: Sequence[int]) -> set[Entry]:
    if found := {entry for entry in entries if entry.param.ndim in ndims}:
        return found
    raise _nothing_matches("ndim", list(ndims), (str(entry.param.ndim) for entry in entries))


def select(inventory: Inventory, rule: RuleSpec) -> set[Entry]:
    if rule.first_name_only:
        whole = {Entry(entry.param, entry.aliases[:1]): entry for entry in inventory.entries}
        found = select(Inventory(list(whole), inventory.modules), replace(rule, first_name_only=None))
        return {whole[entry] for entry in found}
    entries, selections = inventory.entries, []

    def matching(find: Callable[[Sequence[Any]], set[Entry]], patterns: Sequence[Any]) -> set[Entry]:
        """`find` refuses a pattern that matches nothing, which an optional rule passes over."""
        if not rule.optional:
            return find(patterns)
        found: set[Entry] = set()
        for pattern in patterns:
            with suppress(ConfigError):
                found |= find([pattern])
        return found

    if rule.kind:
        selections.append(matching(partial(_by_kind, kinds_of(inventory)), rule.kind))
    if rule.exclude:
        selections.append(set(entries) - matching(lambda globs: by_glob(entries, globs, "exclude"), rule.exclude))
    if rule.match:
        selections.append(matching(partial(by_glob, entries), rule.match))
    if rule.regex is not None:
        selections.append(matching(lambda only: _by_regex(entries, only[0]), [rule.regex]))
    if rule.type:
        selections.append(matching(partial(_by_type, entries), rule.type))
    if rule.ndim:
        selections.append(matching(partial(_by_ndim, entries), rule.ndim))
    selected = set.intersection(*selections)
    if not selected and not rule.optional:
        raise ConfigError("each of its selectors matches some parameter, but no parameter matches them all")
    return selected
