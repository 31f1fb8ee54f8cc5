"""Parameters' names, in groups and in messages."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from .._errors import brief
from .._torch import WRAPPERS

PLANNED_FOR = "planned_for"  # in a plan's group that is not the main optimizer's, the name of its own
_MOST_LISTED = 5


def without_wrappers(name: str) -> str:
    """A parameter's name without what DDP, `torch.compile`, activation checkpointing and FSDP add."""
    return ".".join(part for part in name.split(".") if part not in WRAPPERS.values())


def placeholder_names(group_number: int, count: int) -> list[str]:
    """Names for an unnamed group beside named ones, a mixture that torch refuses."""
    return [f"<group {group_number}>.{index}" for index in range(count)]


def describe_param(groups: Sequence[Mapping[str, Any]], param: Tensor) -> str:
    for number, group in enumerate(groups):
        names = group.get("param_names", ())
        for index, candidate in enumerate(group["params"]):
            if candidate is param:
                return f"parameter {names[index]!r}" if index < len(names) else f"parameter {index} of group {number}"
    return "a parameter"


def listing(names: Sequence[object], spell: Callable[[Any], str] = brief) -> str:
    shown = ", ".join(map(spell, names[:_MOST_LISTED]))
    return shown if len(names) <= _MOST_LISTED else f"{shown} and {len(names) - _MOST_LISTED} more"


def split_named(params: Any) -> tuple[list[Any], list[str] | None]:
    """A group's `params` as a list, and their names if they came as `(name, tensor)` pairs."""
    params = [params] if isinstance(params, Tensor) else list(params)
    if params and all(isinstance(param, tuple) for param in params):
        names, tensors = map(list, zip(*params))
        return tensors, names
    return params, None
