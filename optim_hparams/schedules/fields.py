"""Reading and setting any number of a group, and the value that it has before any schedule."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._errors import fold

UNSCHEDULED = "unscheduled"  # the key under which a group keeps its scheduled fields' base values, but for lr's

_BETAS = ("beta1", "beta2", "beta3")
_NOT_SETTINGS = ("initial_lr", "decay_lr", "lr_mult", "rounding_seed", "format_version", "skipped_steps")

Group = dict[str, Any]


def fields_of(group: Mapping[str, Any]) -> list[str]:
    """The names of the group's numbers."""
    keys = [key for key, value in group.items() if _is_number(value) and key not in _NOT_SETTINGS]
    return keys + [name for name, _ in zip(_BETAS, group.get("betas") or ()) if name not in keys]


def field_named(group: Mapping[str, Any], name: str) -> str | None:
    return next((field for field in fields_of(group) if fold(field) == fold(name)), None)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | Tensor) and not isinstance(value, bool)


def is_off(group: Mapping[str, Any], field: str) -> bool:
    """Whether the user has set it to None, which turns off a field such as `ema_decay`."""
    return group.get(field, 0) is None


def value_of(group: Mapping[str, Any], field: str) -> float:
    return float(group[field] if field in group else group["betas"][_BETAS.index(field)])


def set_value(group: Group, field: str, value: float) -> None:
    if field not in group:
        group["betas"] = tuple(value if name == field else old for name, old in zip(_BETAS, group["betas"]))
    elif isinstance(group[field], Tensor):
        group[field].fill_(value)
    else:  # a count, such as Muon's ns_steps, stays an int
        group[field] = int(value) if isinstance(group[field], int) and value % 1 == 0 else value


def base_of(group: Mapping[str, Any], field: str) -> float | None:
    base = group.get("initial_lr") if field == "lr" else group.get(UNSCHEDULED, {}).get(field)
    return None if base is None else float(base)


def set_base(group: Group, field: str, base: float) -> None:
    if field == "lr":
        group["initial_lr"] = base
    else:  # a new dict, since a checkpoint may share the old one
        group[UNSCHEDULED] = {**group.get(UNSCHEDULED, {}), field: base}


def unscheduled(group: Mapping[str, Any]) -> Group:
    """A copy of `group` in which every field but lr has its base value."""
    plain = {key: value for key, value in group.items() if key != UNSCHEDULED}
    for field, base in group.get(UNSCHEDULED, {}).items():
        if not is_off(plain, field):
            set_value(plain, field, base)
    return plain
