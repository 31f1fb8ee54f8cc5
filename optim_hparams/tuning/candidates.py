"""Each optimizer of a search, and how a choice of settings becomes a recipe for it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING
from typing import Any

from .._errors import ConfigError, fold, under
from ..config.overrides import BETA_FLAGS, section_of
from ..hparams import optimizer_registry as registry
from ..hparams.base import default_of
from ..hparams.catalog import RegistryCatalog
from ..optim.options import defaults_of
from ..recipe import Recipe, muon_on_hidden_matrices
from .scales import SHRINKS, shrink_per_decay, usual_lr
from .section import AUTO, SearchRange, Values

Load = Callable[[Mapping[str, Any]], Recipe]  # from overrides to the file's recipe
Sections = dict[str, Any]

LR, SHRINK = "lr", "shrink"  # the two settings that reach every optimizer of a recipe


class Candidate:
    """One of the optimizers that a search compares. It turns sampled settings into recipes.

    Args:
        load: Reads the file.
        choice: An item of `search.optimizers`, or None for the recipe as it is.
        rivals: The names of all items. A rule that gives parameters to one of them would spoil the comparison.

    Attributes:
        space: The values of each setting that applies to it.
        lr_may_grow: Whether the range of lr is an automatic one.
    """

    def __init__(self, load: Load, choice: Any, rivals: Sequence[str]) -> None:
        self._load, self._choice, self._rivals = load, choice, rivals
        self.space: dict[str, Values] = {}
        self.lr_may_grow = False
        self._fields: dict[str, str] = {}  # the settings that are its fields, each with its override
        sections, _ = self._sections({})
        names = [next(iter(holder["optimizer"])) for holder in _holders(sections)]
        written = (next(iter(holder["optimizer"])) for holder in _holders(load({}).to_dict()))
        self.name = "+".join(dict.fromkeys(written)) if choice is None else name_of(choice)
        self._lead = names.index(self.name) if self.name in names else 0  # the optimizer that the settings are about
        self._hparams = registry._read(_holders(sections)[self._lead]["optimizer"])
        rule = next((name for name, rule in _rules(sections).items() if rule is _holders(sections)[self._lead]), None)
        self._prefix = "optimizer" if rule is None else f"param_groups.rules.{rule}.optimizer"

    def has_field(self, key: str) -> bool:
        fields = set(map(fold, self._hparams._values()))
        return fold(field_of(key).partition(".")[0]) in fields | (BETA_FLAGS.keys() if "betas" in fields else set())

    def add(self, key: str, values: Values, is_field: bool) -> None:
        """`is_field` says whether any candidate has `key` as a field. This one leaves it out if it does not."""
        field = fold(field_of(key)) if is_field else None
        if is_field and not self.has_field(key):
            return
        if values == AUTO and field not in (LR, "weightdecay"):
            raise ConfigError("only lr and weight_decay have automatic ranges. Give choices, or a range")
        if values == AUTO and field == LR:
            if lr := usual_lr(self._hparams):
                self.space[LR], self.lr_may_grow = SearchRange(lr / 10, lr * 10, is_log=True), True
        elif values == AUTO:
            self.space[SHRINK] = SHRINKS
        else:
            key = LR if field == LR else key
            self._fields |= {key: f"{self._prefix}.{field_of(key)}"} if is_field and key != LR else {}
            self.space[key] = self._checked(key, values)

    def _checked(self, key: str, values: Values) -> Values:
        """A recipe must take every choice, and both ends of a range."""
        if isinstance(values, SearchRange) and values.low % 1 == values.high % 1 == 0:
            try:
                self.recipe({key: f"{values.low + 0.5}{values.unit}"})
            except ConfigError:
                values = values._replace(is_whole=True)
        for value in map(values.written, values[:2]) if isinstance(values, SearchRange) else values:
            self.recipe({key: value})
        return values

    def of_the_file(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that are overrides of the file, whichever the optimizer is."""
        return {key: value for key, value in settings.items() if key not in (LR, SHRINK, *self._fields)}

    def recipe(self, settings: Mapping[str, Any]) -> Recipe:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the file's own have been shown once
            sections, carried_shrink = self._sections(self.of_the_file(settings))
            if LR in settings:
                lr = Recipe.load(sections, {f"{self._prefix}.lr": settings[LR]}).to_dict()
                _scale_lrs(sections, _fields_in(_holders(lr)[self._lead])["lr"], self._lead)
            fields = {override: settings[key] for key, override in self._fields.items() if key in settings}
            sections = Recipe.load(sections, fields).to_dict()
            sets_decay = "weightdecay" in map(fold, map(field_of, settings))
            shrink = settings.get(SHRINK, None if sets_decay else carried_shrink)
            for holder in _holders(sections):
                if shrink is not None and "weight_decay" in (fields := _fields_in(holder)):
                    fields["weight_decay"] = float(f"{shrink / _shrink_per_decay(holder):.3g}")
            return Recipe.load(sections)

    def _sections(self, overrides: Mapping[str, Any]) -> tuple[Sections, float | None]:
        """The file's recipe with this optimizer in place of its own, and the shrink to carry over from that one."""
        sections = self._load(overrides).to_dict()
        if len(_holders(sections)) == 1:
            sections = Recipe.load(muon_on_hidden_matrices(sections)).to_dict()
        if self._choice is None:
            return sections, None
        name, rules, before = name_of(self._choice), _rules(sections), dict(_fields_in(sections))
        given = {} if isinstance(self._choice, str) else dict(next(iter(self._choice.values())) or {})
        for rule_name, rule in list(rules.items()):
            if (its := next(iter(rule.get("optimizer", [None])))) in self._rivals and its != name:
                del rules[rule_name]
        holder = next((holder for holder in _holders(sections) if name in holder["optimizer"]), None)
        if holder is not None:
            holder["optimizer"] = registry._write(registry._read({name: {**_fields_in(holder), **given}}))
            return sections, None

        shrink = None
        if "weightdecay" not in map(fold, given):  # it is to decay as fast as the recipe's own optimizer
            shrink = before.get("weight_decay", 0) * _shrink_per_decay(sections)
        add_ons = {key: before[key] for key, off in defaults_of("add-on").items() if before.get(key, off) != off}
        fields = {"momentum": 0.9} if name in ("sgd", "decoupled_sgdw", "lars") else {}
        if (lr_field := registry[name].__dataclass_fields__.get("lr")) and default_of(lr_field) is MISSING:
            fields["lr"] = 1e-3  # for now, since the usual lr depends on the other fields
        hparams = registry._read({name: {**fields, **add_ons, **given}})
        if "lr" not in given and (lr := usual_lr(hparams)):
            hparams = registry._read({name: {**hparams._values(), "lr": float(f"{lr:.3g}")}})
        sections["optimizer"] = registry._write(hparams)
        return Recipe.load(muon_on_hidden_matrices(sections)).to_dict(), shrink


def name_of(choice: Any) -> str:
    """The registry's key for an item of `search.optimizers`: a name, or a name with fields."""
    if not (isinstance(choice, str) or (isinstance(choice, Mapping) and len(choice) == 1)):
        raise ConfigError("each item is an optimizer's name, or `name: {field: value}`")
    name = str(choice if isinstance(choice, str) else next(iter(choice)))
    RegistryCatalog().hparams_class(name)  # which names a misspelt one
    return registry._key(name)


def field_of(key: str) -> str:
    first, _, rest = key.partition(".")
    return rest if section_of(first) == "optimizer" else key


def _rules(sections: Sections) -> dict[str, Any]:
    return sections["param_groups"]["rules"]


def _holders(sections: Sections) -> list[dict[str, Any]]:
    """The recipe and its rules, as far as they name an optimizer."""
    return [holder for holder in (sections, *_rules(sections).values()) if "optimizer" in holder]


def _fields_in(holder: Mapping[str, Any]) -> dict[str, Any]:
    return next(iter(holder["optimizer"].values()))


def _shrink_per_decay(holder: Mapping[str, Any]) -> float:
    return shrink_per_decay(registry._read(holder["optimizer"]))


def _scale_lrs(sections: Sections, lr: float, lead: int) -> None:
    """Give one optimizer this lr, and keep every other lr in proportion."""
    leads = _fields_in(_holders(sections)[lead])
    others = [_fields_in(holder) for holder in _holders(sections) if "prodigy" not in holder["optimizer"]]
    for settings in (*others, *_rules(sections).values()):
        if settings is not leads and settings.get("lr") and leads["lr"]:
            settings["lr"] = float(f"{settings['lr'] * lr / leads['lr']:.3g}")
    leads["lr"] = lr


def candidates_of(load: Load, optimizers: Sequence[Any] | None, space: Mapping[str, Values]) -> list[Candidate]:
    with under("optimizers"):
        names = list(map(name_of, optimizers or ()))
        if twice := [name for name in names if names.count(name) > 1]:
            raise ConfigError(f"{twice[0]} is listed twice. Put the settings that differ in `space`")
        candidates = [Candidate(load, choice, names) for choice in optimizers or [None]]
    for key, values in space.items():
        with under("space", key):
            if section_of(key) == "optimizer":
                raise ConfigError("list the optimizers to compare under `optimizers`")
            is_field = any(candidate.has_field(key) for candidate in candidates)
            for candidate in candidates:
                try:
                    if values == AUTO and not is_field:
                        load({key: 0})  # which names a misspelt key
                    candidate.add(key, values, is_field)
                except ConfigError as error:
                    raise ConfigError(f"with {candidate.name}, {error.problem}") from None
    return candidates


def extremes(candidate: Candidate) -> Iterator[dict[str, Any]]:
    """Each setting by itself, at each choice or end."""
    for key, values in candidate.space.items():
        yield from (
            {key: value} for value in (map(values.written, values[:2]) if isinstance(values, SearchRange) else values)
        )
