"""Each optimizer of a search, and how a choice of settings becomes a recipe for it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING
from typing import Any

from .._errors import ConfigError, fold, under
from ..config.overrides import BETA_FLAGS, section_of
from ..hparams import OptimizerHparams
from ..hparams import optimizer_registry as registry
from ..hparams.base import default_of
from ..hparams.catalog import RegistryCatalog
from ..hparams.groups import SELECTION_KEYS
from ..hparams.schedule_registry import read_schedules
from ..optim.options import defaults_of
from ..recipe import SHARED_WITH_MUON, Recipe, muon_on_hidden_matrices
from .scales import SHRINKS, shrink_per_decay, usual_lr
from .section import AUTO, SearchHparams, SearchRange, Values

Load = Callable[[Mapping[str, Any]], Recipe]  # from overrides to the file's recipe
Sections = dict[str, Any]

LR, SHRINK = "lr", "shrink"  # the two settings that reach every optimizer of a recipe
_DECAY = fold("weight_decay")


class Candidate:
    """One of the optimizers that a search compares. It turns sampled settings into recipes.

    Args:
        load: Reads the file.
        choice: An item of `search.optimizers`, or None for the recipe as it is.
        has_rivals: Whether other optimizers are compared with it.

    Attributes:
        space: The values of each setting that applies to it.
        lr_may_grow: Whether the range of lr is an automatic one.
    """

    def __init__(self, load: Load, choice: Any, has_rivals: bool) -> None:
        self._load, self._choice = load, choice
        self._fixed = dict(next(iter(choice.values())) or {}) if isinstance(choice, Mapping) else {}
        self.space: dict[str, Values] = {}
        self.lr_may_grow = False
        self._fields: set[str] = set()  # the settings that are its fields
        written = _holders(load({}).to_dict())
        self.name = "+".join(dict.fromkeys(map(_name_in, written))) if choice is None else name_of(choice)
        self._replaces_main = choice is not None and self.name not in map(_name_in, written[:1] + _muons(written))
        # A `weight_decay` means something else to each optimizer, but a shrink does not.
        self._keeps_shrink = (has_rivals or self._replaces_main) and not self.fixes("weight_decay")
        sections = self._sections({})[0]
        self._hparams = registry._read(self._lead(sections)["optimizer"])

    def _lead(self, sections: Sections) -> dict[str, Any]:
        """The recipe or the rule that names the optimizer which the settings are about."""
        return _muons(_holders(sections))[0] if self.name == "muon" else sections

    def has_field(self, key: str) -> bool:
        return _whole_field(key) in map(fold, self._hparams._values())

    def fixes(self, key: str) -> bool:
        fixed = set(map(fold, self._fixed))
        return _whole_field(key) in fixed or fold(field_of(key)) in fixed | set(map(_whole_field, self._fixed))

    def add(self, key: str, values: Values, is_field: bool) -> None:
        """`is_field` says whether any candidate has `key` as a field. This one leaves out what it lacks or fixes."""
        field = fold(field_of(key)) if is_field else None
        if is_field and (not self.has_field(key) or self.fixes(key)):
            return
        if values == AUTO and field not in (LR, _DECAY):
            raise ConfigError("only lr and weight_decay have automatic ranges. Give choices, or a range")
        if values == AUTO and field == LR:
            if lr := usual_lr(self._hparams):
                self.space[LR], self.lr_may_grow = SearchRange(lr / 10, lr * 10, is_log=True), True
        elif values == AUTO:
            self.space[SHRINK] = SHRINKS
        else:
            key = LR if field == LR else key
            self._fields |= {key} if is_field and key != LR else set()
            self.space[key] = self._checked(key, values)

    def _checked(self, key: str, values: Values) -> Values:
        """A recipe must take every choice, and both ends of a range."""
        if isinstance(values, SearchRange) and values.low % 1 == values.high % 1 == 0:
            try:
                self.recipe({key: f"{values.low + 0.5}{values.unit}"})
            except ConfigError:
                values = values._replace(is_whole=True)
        for value in _choices_or_ends(values):
            self.recipe({key: value})
            if self._replaces_main and self._load(self.of_the_file({key: value})).optimizer != self._load({}).optimizer:
                raise ConfigError("it reaches only the optimizer that this one replaces. Search a field, such as `lr`")
        return values

    def of_the_file(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that are overrides of the file, whichever the optimizer is."""
        return {key: value for key, value in settings.items() if key not in (LR, SHRINK, *self._fields)}

    def recipe(self, settings: Mapping[str, Any]) -> Recipe:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the file's own have been shown once
            sections, files_shrinks = self._sections(self.of_the_file(settings))
            if LR in settings:
                lr = _fields_in(self._lead(self._with_fields(sections, {LR: settings[LR]})))["lr"]
                _scale_lrs(sections, lr, _fields_in(self._lead(sections)))
            fields = {field_of(key): value for key, value in settings.items() if key in self._fields}
            sections = self._with_fields(sections, fields)
            if SHRINK in settings:
                _set_shrink(_holders(sections), settings[SHRINK])
            elif self._keeps_shrink and _DECAY not in map(fold, fields):
                _set_shrink([self._lead(sections)], files_shrinks[-1])
                _set_shrink([sections], files_shrinks[0])  # which is the lead too, unless that is Muon
            return Recipe.load(sections)

    def _with_fields(self, sections: Sections, fields: Mapping[str, Any]) -> Sections:
        """A copy in which its optimizer has these fields. The AdamW beside Muon shares some."""
        lead = self._lead(sections)
        places = (f"param_groups.rules.{name}.optimizer" for name, rule in _rules(sections).items() if rule is lead)
        place = next(places, "optimizer")
        overrides = {f"{place}.{key}": value for key, value in fields.items()}
        shared = set(map(fold, SHARED_WITH_MUON)) & set(map(fold, _fields_in(sections)))
        overrides |= {f"optimizer.{key}": value for key, value in fields.items() if fold(key) in shared}
        return Recipe.load(sections, overrides).to_dict()

    def _sections(self, overrides: Mapping[str, Any]) -> tuple[Sections, list[float]]:
        """The file's recipe with this optimizer as its main one, and the shrinks of the file's own and of its Muon."""
        sections = self._load(overrides).to_dict()
        written = [sections, *_muons(_holders(sections))[:1]]
        shrinks = [_fields_in(holder).get("weight_decay", 0) * _shrink_per_decay(holder) for holder in written]
        if self._replaces_main:
            _refuse_values_of_one_optimizer(sections, self.name)
            sections["optimizer"] = registry._write(self._in_place_of(_fields_in(sections)))
        if self.name == "muon":
            return muon_on_hidden_matrices(self._with_fields(sections, self._fixed)), shrinks
        if self._choice is not None:
            _remove_muon(sections)
        return self._with_fields(sections, self._fixed), shrinks

    def _in_place_of(self, before: Mapping[str, Any]) -> OptimizerHparams:
        """This optimizer at its usual lr, with the add-ons of the one `before`."""
        add_ons = {key: before[key] for key, off in defaults_of("add-on").items() if before.get(key, off) != off}
        fields = {"momentum": 0.9} if self.name in ("sgd", "decoupled_sgdw", "lars") else {}
        if (lr_field := registry[self.name].__dataclass_fields__.get("lr")) and default_of(lr_field) is MISSING:
            fields["lr"] = 1e-3  # for now, since the usual lr depends on the other fields
        unfixed = {key: value for key, value in (fields | add_ons).items() if not self.fixes(key)}
        fixed = {key: value for key, value in self._fixed.items() if fold(key) not in BETA_FLAGS}  # those come later
        hparams = registry._read({self.name: unfixed | fixed})
        if not self.fixes(LR) and (lr := usual_lr(hparams)):
            return registry._read({self.name: {**hparams._values(), "lr": float(f"{lr:.3g}")}})
        return hparams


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


def _whole_field(key: str) -> str:
    """The field that a setting is, or is an item of. It is folded."""
    field = fold(field_of(key).partition(".")[0])
    return "betas" if field in BETA_FLAGS else field


def _rules(sections: Sections) -> dict[str, Any]:
    return sections["param_groups"]["rules"]


def _holders(sections: Sections) -> list[dict[str, Any]]:
    """The recipe and its rules, as far as they name an optimizer."""
    return [holder for holder in (sections, *_rules(sections).values()) if "optimizer" in holder]


def _muons(holders: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [holder for holder in holders if "muon" in holder.get("optimizer", ())]


def _name_in(holder: Mapping[str, Any]) -> str:
    return next(iter(holder["optimizer"]))


def _fields_in(holder: Mapping[str, Any]) -> dict[str, Any]:
    return holder["optimizer"][_name_in(holder)]


def _shrink_per_decay(holder: Mapping[str, Any]) -> float:
    return shrink_per_decay(registry._read(holder["optimizer"]))


def _set_shrink(holders: Sequence[dict[str, Any]], shrink: float) -> None:
    for holder in holders:
        if "weight_decay" in (fields := _fields_in(holder)):
            fields["weight_decay"] = float(f"{shrink / _shrink_per_decay(holder):.3g}")


def _scale_lrs(sections: Sections, lr: float, leads: dict[str, Any]) -> None:
    """Give this lr to the optimizer whose fields are `leads`, and keep every other lr in proportion."""
    others = [_fields_in(holder) for holder in _holders(sections) if "prodigy" not in holder["optimizer"]]
    for settings in (*others, *_rules(sections).values()):
        if settings is not leads and settings.get("lr") and leads["lr"]:
            settings["lr"] = float(f"{settings['lr'] * lr / leads['lr']:.3g}")
    leads["lr"] = lr


def _remove_muon(sections: Sections) -> None:
    """Muon's rule is what makes the candidate `muon`. If a schedule names the rule, it stays as a selection."""
    rules = _rules(sections)
    scheduled = {name for schedule in read_schedules(sections["scheduler"]) for name in schedule.only}
    for name in [name for name, rule in rules.items() if _muons([rule])]:
        if name in scheduled:
            rules[name] = {key: value for key, value in rules[name].items() if key in SELECTION_KEYS} | {"lr_mult": 1}
        else:
            del rules[name]


def _refuse_values_of_one_optimizer(sections: Sections, successor: str) -> None:
    for name, rule in _rules(sections).items():
        for key, multiplier in ("lr", "lr_mult"), ("weight_decay", "wd_mult"):
            if rule.get(key) and "optimizer" not in rule:
                problem = f"the {key} of rule {name!r} suits {_name_in(sections)}, and would not suit {successor}"
                raise ConfigError(f"{problem}. Give the rule `{multiplier}` in its place")


def _choices_or_ends(values: Values) -> Sequence[Any]:
    return list(map(values.written, values[:2])) if isinstance(values, SearchRange) else values


def candidates_of(load: Load, section: SearchHparams) -> list[Candidate]:
    with under("optimizers"):
        names = list(map(name_of, section.optimizers or ()))
        if twice := [name for name in names if names.count(name) > 1]:
            raise ConfigError(f"{twice[0]} is listed twice. Put the settings that differ in `space`")
        candidates = [Candidate(load, choice, len(names) > 1) for choice in section.optimizers or [None]]
    for key, values in section.values.items():
        with under("space", key):
            if section_of(key) == "optimizer":
                raise ConfigError("list the optimizers to compare under `optimizers`")
            owners = [candidate for candidate in candidates if candidate.has_field(key)]
            if section.space and owners and all(candidate.fixes(key) for candidate in owners):
                raise ConfigError("`optimizers` fixes it for every optimizer that has it")
            for candidate in candidates:
                try:
                    if values == AUTO and not owners:
                        load({key: 0})  # which names a misspelt key
                    candidate.add(key, values, bool(owners))
                except ConfigError as error:
                    raise ConfigError(f"with {candidate.name}, {error.problem}") from None
    return candidates


def extremes(candidate: Candidate) -> Iterator[dict[str, Any]]:
    """Each setting by itself, at each choice or end."""
    for key, values in candidate.space.items():
        yield from ({key: value} for value in _choices_or_ends(values))
