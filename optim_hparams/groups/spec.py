"""What the planner is asked for, as plain data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class OptimizerSpec:
    """What the planner must know of an optimizer."""

    name: str
    settings: Mapping[str, Any]  # every field, with its configured value
    decay_style: Callable[[Mapping[str, Any]], str | None]  # of a group; None if the class is not ours
    is_adaptive: bool
    shape_problem: Callable[[Mapping[str, Any], Sequence[int]], str | None] = lambda group, shape: None


@dataclass(frozen=True, eq=False)
class RuleSpec:
    """A group rule. It applies to the parameters that all of its given selectors match."""

    name: str
    match: Sequence[str] = ()
    regex: str | None = None
    type: Sequence[str] = ()
    ndim: Sequence[int] = ()
    lr_mult: float | None = None
    wd_mult: float | None = None
    freeze: bool | None = None
    kind: Sequence[str] = ()
    exclude: Sequence[str] = ()
    first_name_only: bool | None = None
    optimizer: OptimizerSpec | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    optional: bool | None = None
    storage: Mapping[str, Any] = field(default_factory=dict)  # how its groups hold their state


@dataclass(frozen=True)
class GroupsSpec:
    no_decay: Sequence[str] = ()
    layer_rate: float | None = None
    layers: Sequence[str] = ()
    first_layer_lr_mult: float | None = None
    last_layer_lr_mult: float | None = None
    bias_lr_mult: float | None = None
    apply_lr_mult_to_wd: bool = True
    rules: Sequence[RuleSpec] = ()
    lr_mult: float | None = None
    # Groups that a trainer has made, each with `params`. Their settings stand in for the main optimizer's.
    given_groups: Sequence[Mapping[str, Any]] = ()
