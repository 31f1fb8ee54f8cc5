"""Applying overrides to a recipe's sections."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace

from .._decode import as_list
from .._errors import ConfigError, fold, unknown
from .catalog import Catalog
from .flags import Override
from .merge import Path, holds_rules, holds_settings, is_choice, merge, spelt_out
from .node import SECTIONS, Node

_SECTION_OF = {fold(name): name for name in SECTIONS} | {"optimizers": "optimizer", "schedulers": "scheduler"}
SWITCHES = (  # outside the optimizer, folded
    "freeze", "optional", "offload", "applylrmulttowd", "firstnameonly", "roundwarmupup", "fromstep0", "wholesteps",
)  # fmt: skip
BETA_FLAGS = {"beta1": 0, "beta2": 1}


def section_of(key: str) -> str | None:
    return _SECTION_OF.get(fold(key))


def field_set_by(override: Override) -> str | None:
    """The main optimizer's field that it sets, folded."""
    first, *rest = override.path
    return fold(override.path[-1]) if section_of(first) == ("optimizer" if rest else None) else None


def apply_overrides(recipe: Node, overrides: Sequence[Override], catalog: Catalog) -> Node:
    given_fields = set(map(field_set_by, overrides))
    # The choice of optimizer goes first, wherever it stands, since it decides what the other flags mean.
    for override in sorted(overrides, key=lambda o: not (len(o.path) == 1 and section_of(o.path[0]))):
        section = section_of(override.path[0])
        if section is None and len(override.path) > 1:
            raise override.node.error(unknown("section", override.path[0], SECTIONS))
        keys = (section, *override.path[1:]) if section else ("optimizer", *override.path)
        recipe = _Setter(override, catalog, given_fields).set(recipe, (), keys)
    return recipe


class _Setter:
    """Writes one override into a copy of the tree."""

    def __init__(self, override: Override, catalog: Catalog, given_fields: set[str | None]) -> None:
        self._override, self._catalog, self._given_fields = override, catalog, given_fields
        self._new = override.node

    def set(self, node: Node, path: Path, keys: tuple[str, ...]) -> Node:
        """A copy of `node`, which is at `path`, with the override's value at `keys`."""
        node = spelt_out(node, path)
        if is_choice(path):
            return self._set_in_choice(node, path, keys)
        if not keys:
            if self._override.is_bare and path[-1] not in SWITCHES:
                raise self._new.error("it needs a value")
            new = spelt_out(self._new, path)
            return merge(node, new, self._catalog, path) if isinstance(new.value, dict) and not node.problem else new
        if isinstance(node.value, list):
            return self._set_in_list(node, path, keys)
        key = keys[0] if holds_rules(path) else node.key_for(keys[0]) or keys[0]
        child = self.set(node.children.get(key, self._new.holding(None)), (*path, fold(key)), keys[1:])
        return self._with(node, key, child)

    def _with(self, node: Node, key: str, child: Node) -> Node:
        if not isinstance(node.value, dict):
            return self._new.holding({key: child})
        return replace(node, value={**node.children, key: child})

    def _set_in_list(self, node: Node, path: Path, keys: tuple[str, ...]) -> Node:
        items = list(node.value)
        if keys[0] in map(str, range(len(items))):
            index, keys = int(keys[0]), keys[1:]
        elif len(items) == 1 and is_choice(path):
            index = 0
        else:
            raise self._new.error(f"this is a list of {len(items)}: pick an item by its number, from 0")
        items[index] = self.set(items[index], path, keys)
        return replace(node, value=items)

    def _set_in_choice(self, node: Node, path: Path, keys: tuple[str, ...]) -> Node:
        kind = path[-1]
        if not keys:
            return self._choose(node, path)
        if isinstance(node.value, list):
            return self._set_in_list(node, path, keys)
        name = next(iter(node.children), None)
        if (named := self._catalog.key(kind, keys[0])) is not None and len(keys) > 1:
            if name is not None and self._catalog.key(kind, name) != named:
                raise self._new.error(f"the {kind} is {name}, not {named}. To switch, pass --{kind} {named} as well")
            name, keys = name or keys[0], keys[1:]
        if name is None:
            raise self._new.error(f"there is no {kind} to set this on: name one in the file, or pass --{kind} NAME")
        if node.children and (len(node.children) > 1 or self._catalog.key(kind, name) is None):
            return node  # the file's own mistake, which is reported when the section is read
        settings = node.children.get(name, self._new.holding({}))
        if kind == "optimizer":
            return self._with(node, name, self._set_field(settings, name, (*path, fold(name)), keys))
        return self._with(node, name, self.set(settings, (*path, fold(name)), keys))

    def _set_field(self, settings: Node, optimizer: str, path: Path, keys: tuple[str, ...]) -> Node:
        defaults = {name: field.default for name, field in self._catalog.fields("optimizer", optimizer).items()}
        fields = {fold(field): field for field in defaults}
        wanted, new = fold(keys[0]), self._new
        if wanted not in fields and wanted in BETA_FLAGS and "betas" in fields:
            wanted, keys = "betas", ("betas", str(BETA_FLAGS[wanted]))
        elif wanted not in fields and self._override.is_bare and wanted.startswith("no") and wanted[2:] in fields:
            wanted, new = wanted[2:], new.holding(False)
        if wanted not in fields:
            raise new.error(unknown(f"field of {optimizer}", keys[0], defaults))
        field = fields[wanted]
        if self._override.is_bare and not isinstance(defaults[field], bool):
            raise new.error("it needs a value")
        key = settings.key_for(field) or field
        if len(keys) > 1:
            current = settings.children.get(key) or new.holding(defaults[field])
            if not isinstance(current.value, list):
                current = current.holding(as_list(current.plain(field), split=True))
            new = replace(self._set_in_list(current, (*path, wanted), keys[1:]), place=new.place)
        return self._with(settings, key, new)

    def _choose(self, node: Node, path: Path) -> Node:
        if self._override.is_bare:
            raise self._new.error("it needs a name")
        kind, new = path[-1], spelt_out(self._new, path)
        node = node.value[0] if isinstance(node.value, list) and len(node.value) == 1 else node
        if holds_settings(node, kind, self._catalog):
            node = node.holding({"": node})  # the flag gives the name that the file lacks
        if len(new.children) != 1 or len(node.children) != 1:
            return new
        ((old_name, old),), ((name, settings),) = node.children.items(), new.children.items()
        before, after = self._catalog.key(kind, old_name), self._catalog.key(kind, name)
        if after is None and kind == "optimizer":
            raise new.error(self._catalog.miss(name))
        if after is None:
            return new
        # What another flag replaces need not be carried over, or warned of.
        replaced = {*map(fold, settings.children), *(self._given_fields if path == ("optimizer",) else ())}
        rest = replace(old, value={key: node for key, node in old.children.items() if fold(key) not in replaced})
        kept = old if before == after else self._carry_over(kind, rest, before, after)
        return new.holding({name: merge(kept, settings, self._catalog) if settings.children else kept})

    def _carry_over(self, kind: str, old: Node, before: str | None, after: str) -> Node:
        """The settings that both optimizers, or both schedules, have."""
        fields = set(map(fold, self._catalog.fields(kind, after)))
        kept = {key: value for key, value in old.children.items() if fold(key) in fields}
        notes = []
        dropped = [key for key, node in old.children.items() if key not in kept and fold(node.value) != fold(after)]
        if dropped:
            notes.append(f"{after} has no {', '.join(dropped)}, so the file's value is dropped")
        had_lr = kind == "optimizer" and before is not None and "lr" in self._catalog.fields(kind, before)
        if had_lr and "lr" in map(fold, kept):
            # An optimizer that finds its own step size has a default lr of 1.
            finders = [key for key in (before, after) if self._catalog.fields(kind, key)["lr"].default == 1]
            if len(finders) == 1:
                notes.append(f"{finders[0]}'s lr is usually 1, so the file's lr will not suit {after}. Give --lr")
        if before is not None and "weightdecay" in map(fold, kept):
            try:
                values = old.plain()
            except ConfigError:
                values = {}
            styles = self._catalog.decay_style(before, values), self._catalog.decay_style(after, values)
            if styles[0] != styles[1]:
                notes.append(f"the file's weight_decay is kept but changes meaning, from {styles[0]} to {styles[1]}")
        if notes:
            warnings.warn(f"--{kind} {after}: {'; '.join(notes)}", stacklevel=2)
        return self._new.holding(kept)
