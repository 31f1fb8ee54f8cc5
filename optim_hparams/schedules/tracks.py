"""Schedules with their targets: which field of which groups each one drives."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._errors import ConfigError, Key, under, unknown
from . import fields
from .shapes import Schedule

EXEMPT = "<no_decay>"  # among the labels of a group that is exempt from decay

_BELOW_ONE = ("momentum", "beta1", "beta2", "beta3")  # at 1, an average would never take in anything new
_MOST_CHECKED_STEPS = 5000


class Labels(list[str]):
    """The names by which `only` picks a group of a recipe, with what `values` must respect in it.

    Attributes:
        set_by: Each field that a rule gives a value of its own, with that rule's name.
    """

    def __init__(self, names: Iterable[str] = (), decay_mult: float = 1.0, set_by: Mapping[str, str] = {}) -> None:
        super().__init__(names)
        self.decay_mult, self.set_by = decay_mult, set_by


class Track(NamedTuple):
    """A schedule, with the field and the groups that it drives."""

    schedule: Schedule
    field: str = "lr"
    only: tuple[str, ...] = ()  # names of group rules; all groups if empty
    is_absolute: bool = False  # whether it gives the value itself, and not a factor
    corners: tuple[float, ...] = ()  # steps at which it may have an extreme
    path: tuple[Key, ...] = ()  # where it stands in the recipe


class Driver(NamedTuple):
    """All the schedules that act on one field of one group."""

    factors: tuple[Schedule, ...]
    values: Schedule | None
    scale: float  # of `values`

    def factor(self, step: float) -> float:
        product = 1.0
        for schedule in self.factors:
            product *= schedule(step)
        return product

    def value(self, base: float, step: float) -> float:
        return (base if self.values is None else self.values(step) * self.scale) * self.factor(step)


def drivers_of(group: Mapping[str, Any], labels: Collection[str], tracks: Sequence[Track]) -> dict[str, Driver]:
    """The group's driver for each scheduled field. `labels` are the names of the rules that made the group."""
    drivers: dict[str, Driver] = {}
    for track in tracks:
        field = fields.field_named(group, track.field)
        if field is None or (track.only and not any(name in labels for name in track.only)):
            continue
        old = drivers.get(field, Driver((), None, 1.0))
        if not track.is_absolute:
            drivers[field] = old._replace(factors=(*old.factors, track.schedule))
        elif old.values is not None:
            raise ConfigError(f"another schedule already gives `values` for {field} in one of these groups", track.path)
        else:
            drivers[field] = old._replace(values=track.schedule, scale=_scale_of_values(group, labels, field, track))
    return drivers


def _scale_of_values(group: Mapping[str, Any], labels: Collection[str], field: str, track: Track) -> float:
    """The group's multipliers still apply, and a 0 that a rule has set stays 0."""
    is_zeroed = _overruled(labels, field, track) and not (fields.base_of(group, field) or fields.value_of(group, field))
    if is_zeroed or (field == "weight_decay" and EXEMPT in labels):
        return 0.0
    return {"lr": group.get("lr_mult", 1.0), "weight_decay": getattr(labels, "decay_mult", 1.0)}.get(field, 1.0)


def _overruled(labels: Collection[str], field: str, track: Track) -> str | None:
    """The rule that has set the field, unless the track names it."""
    set_by = getattr(labels, "set_by", {})
    rule = set_by.get(field, set_by.get("betas") if field.startswith("beta") else None)
    return None if rule in track.only else rule


def warn_of_overruled(
    groups: Sequence[Mapping[str, Any]], labels: Sequence[Collection[str]], tracks: Sequence[Track]
) -> None:
    found: dict[tuple[str, str], None] = {}
    for track in (track for track in tracks if track.is_absolute):
        for group, names in zip(groups, labels):
            for field, driver in drivers_of(group, names, [track]).items():
                if driver.scale and (rule := _overruled(names, field, track)):
                    found[field, rule] = None
    for field, rule in found:
        problem = f"a schedule's `values` replace the {field} that the rule {rule!r} has set"
        warnings.warn(f"{problem}. `factors` would keep it in proportion", stacklevel=5)


def check_targets(
    groups: Sequence[Mapping[str, Any]], labels: Sequence[Collection[str]], tracks: Sequence[Track]
) -> None:
    """Every track must reach something."""
    names = sorted({name for rules in labels for name in rules} - {EXEMPT})
    for track in tracks:
        with under(*track.path):
            for name in track.only:
                if name not in names:
                    raise ConfigError(unknown("group rule", name, names), ["only"])
            chosen = [
                g for g, rules in zip(groups, labels) if not track.only or any(name in rules for name in track.only)
            ]
            if not any(fields.field_named(group, track.field) for group in chosen):
                offered = dict.fromkeys(field for group in chosen for field in fields.fields_of(group))
                is_unset = any(fields.is_off(group, track.field) for group in chosen)
                problem = f"{track.field} is not set, so it is off. Give it a value under the optimizer"
                raise ConfigError(problem if is_unset else unknown("field", track.field, offered), ["field"])


def check_ranges(
    group: Mapping[str, Any],
    drivers: Mapping[str, Driver],
    tracks: Sequence[Track],
    total_steps: int | None,
    check: Callable[[Mapping[str, Any]], object],
) -> None:
    """Give `check` the group with each scheduled field at its lowest, at its highest, and at a fraction."""
    if not drivers:
        return
    last = max([total_steps or 0, *(corner for track in tracks for corner in track.corners if total_steps is None)])
    steps = {*range(0, int(last) + 1, int(last) // _MOST_CHECKED_STEPS + 1), last}
    steps |= {corner for track in tracks for corner in track.corners if corner <= last}
    for field, driver in drivers.items():
        if field == "lr":
            continue
        base = fields.base_of(group, field) or fields.value_of(group, field)
        values = {driver.value(base, step): step for step in sorted(steps, reverse=True)}
        fractions = [value for value in values if value % 1 != 0]
        for value in (min(values), max(values), *fractions[-1:]):
            changed = {**group, field: base} if field in group else dict(group)  # a tensor would be filled in place
            fields.set_value(changed, field, value)
            try:
                if field in _BELOW_ONE and value >= 1:
                    raise ConfigError("it must stay below 1")
                check(changed)
            except ConfigError as error:
                path = next(track.path for track in tracks if fields.field_named(group, track.field) == field)
                raise ConfigError(
                    f"it takes {field} to {value:g} at step {values[value]:g}: {error.problem}", path
                ) from None
