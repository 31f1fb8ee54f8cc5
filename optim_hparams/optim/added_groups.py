"""Which optimizer takes a group that is added during a run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from .._errors import ConfigError, brief, fold
from ..params.naming import PLANNED_FOR


def member_for(group: Mapping[str, Any], members: Sequence[Optimizer]) -> Optimizer:
    """The one that an added group goes to. That is the first, unless a recipe has planned the group for another."""
    if (name := group.get(PLANNED_FOR)) is None:
        return members[0]
    for member in reversed(members):
        if fold(type(member).__name__) == fold(name):
            return member
    raise ConfigError(
        f"the group {brief(group.get('name'))} was planned for {name}, which is no part of this optimizer. Build the "
        "recipe again, and load this optimizer's and its scheduler's `state_dict()` into the new ones"
    )
