"""Noticing that another tool has put flat shards in the groups, as FSDP1 and DeepSpeed's ZeRO do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._torch import is_flattened_by_fsdp1
from .sharding import is_distributed

BY_FSDP1 = "FSDP1 has flattened the parameters into shards that do not tell how they fit together"
BY_REPLACING = "another tool, such as DeepSpeed's ZeRO, has replaced a group's parameters with flat shards of them"


class _Given(NamedTuple):
    group: Mapping[str, Any]  # kept, so that its id stays its own
    ids: frozenset[int]  # of its parameters
    has_matrices: bool


class Outlines:
    """What each group held when it was first seen."""

    def __init__(self) -> None:
        self._given: dict[int, _Given] = {}

    def note(self, groups: Sequence[Mapping[str, Any]]) -> None:
        for group in groups:
            if id(group) not in self._given and (params := group["params"]):
                self._given[id(group)] = _Given(group, frozenset(map(id, params)), any(own.ndim > 1 for own in params))

    def flattening(self, groups: Sequence[Mapping[str, Any]]) -> str | None:
        """How the tensors have been flattened, if they have."""
        self.note(groups)
        for group in groups:
            params = group["params"]
            if not params or params[0].ndim != 1 or any(param.ndim != 1 for param in params):
                continue
            # FSDP1 may come before the optimizer, but it marks what it has made.
            if is_distributed() and any(map(is_flattened_by_fsdp1, params)):
                return BY_FSDP1
            given = self._given[id(group)]
            if given.ids.isdisjoint(map(id, params)) and (given.has_matrices or len(params) != len(given.ids)):
                return BY_REPLACING
        return None
