"""Noticing that another tool has put shards in the groups that look like whole tensors, as FSDP1 does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from .._torch import is_flattened_by_fsdp1
from .sharding import is_distributed, is_dtensor

BY_FSDP1 = "FSDP1 has flattened the parameters into shards that do not tell how they fit together"
BY_REPLACING = "another tool, such as DeepSpeed's ZeRO, has replaced a group's parameters with flat shards of them"
BY_TRANSFORMERS = "transformers' tensor parallelism has cut the parameters into shards that are plain tensors"


class _Given(NamedTuple):
    group: Mapping[str, Any]  # kept, so that its id stays its own
    ids: frozenset[int]  # of its parameters
    has_matrices: bool


class FlatShardDetector:
    """What each group held when it was first seen."""

    def __init__(self) -> None:
        self._given: dict[int, _Given] = {}
        self._is_cut_by_transformers = False

    def note_model(self, model: nn.Module) -> None:
        meshes = ((module, vars(module).get("_hf_device_mesh")) for module in model.modules())
        cut = (module for module, mesh in meshes if mesh is not None and mesh.size() > 1)
        self._is_cut_by_transformers = any(
            not is_dtensor(param) for module in cut for param in module.parameters(False)
        )

    def note(self, groups: Sequence[Mapping[str, Any]]) -> None:
        for group in groups:
            if id(group) not in self._given and (params := group["params"]):
                self._given[id(group)] = _Given(
                    group, frozenset(map(id, params)), any(param.ndim > 1 for param in params)
                )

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
        return BY_TRANSFORMERS if self._is_cut_by_transformers else None
