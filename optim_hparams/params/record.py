"""What a recorded step shows: each parameter's norms, and a flat summary for a logger."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .._errors import nearest
from .._numbers import lr_in_effect
from .._tables import as_text
from ..rules.rule import Groups
from .naming import placeholder_names


class Norms(NamedTuple):
    """One parameter's norms in a recorded step, over all its shards."""

    grad_norm: float  # before clipping
    weight_norm: float  # before the step
    update_norm: float  # of the change in the weights, decay included


class Record(Mapping[str, Norms]):
    """The norms of each parameter that the block's last step had a gradient for, by name."""

    def __init__(self) -> None:
        self._norms: dict[int, Norms] = {}  # by the id of the parameter
        self._groups: list[tuple[str, float, dict[str, int]]] = []  # each one's name, lr and parameters
        self._grad_norm = 0.0
        self._skipped_steps = 0
        self._named: dict[str, Norms] | None = None

    def begin_step(self, groups: Groups) -> None:
        self._norms, self._grad_norm, self._named = {}, 0.0, None
        self._groups = [
            (name, lr_in_effect(group), dict(zip(_param_names(group, number), map(id, group["params"]))))
            for number, (name, group) in enumerate(zip(group_names(groups), groups))
        ]

    def add(self, params: Sequence[Tensor], norms: np.ndarray, grad_norm: float, skipped_steps: int) -> None:
        """Take in a step's norms. Inside backward, each part of the model brings its own, with its `grad_norm`."""
        self._norms.update(zip(map(id, params), map(Norms._make, norms.tolist())))
        self._grad_norm = math.hypot(self._grad_norm, grad_norm)
        self._skipped_steps, self._named = skipped_steps, None

    def flat(self) -> dict[str, float]:
        """`grad_norm`, `skipped_steps`, and each group's `lr/NAME`, `grad_norm/NAME` and `update_ratio/NAME`."""
        if not self._groups:
            raise RuntimeError("nothing has been recorded: call step() inside the block")
        figures = {"grad_norm": self._grad_norm, "skipped_steps": float(self._skipped_steps)}
        for name, lr, params in self._groups:
            members = [self._norms[key] for key in params.values() if key in self._norms]
            grad, weight, update = (math.hypot(*(norms[column] for norms in members)) for column in range(3))
            figures |= {f"lr/{name}": lr, f"grad_norm/{name}": grad}
            figures[f"update_ratio/{name}"] = update / weight if weight else 0.0
        return figures

    def _by_name(self) -> dict[str, Norms]:
        if self._named is None:
            pairs = (pair for *_, params in self._groups for pair in params.items())
            self._named = {name: self._norms[key] for name, key in pairs if key in self._norms}
        return self._named

    def __getitem__(self, name: str) -> Norms:
        if name not in self._by_name():
            raise KeyError(
                f"no parameter {name!r} had a gradient in a recorded step; the nearest is {nearest(name, self, 0)!r}"
            )
        return self._by_name()[name]

    def __contains__(self, name: object) -> bool:
        return name in self._by_name()

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name())

    def __len__(self) -> int:
        return len(self._by_name())

    def __repr__(self) -> str:
        rows = ([name, *(f"{norm:.4g}" for norm in norms)] for name, norms in self.items())
        return as_text(["parameter", *Norms._fields], rows)


def _param_names(group: Mapping[str, list], number: int) -> list[str]:
    names = group.get("param_names", [])
    return names if len(names) == len(group["params"]) else placeholder_names(number, len(group["params"]))


def group_names(groups: Groups) -> list[str]:
    """Each group's `name`, or its number where it has none of its own."""
    names = [str(group.get("name", f"group_{number}")) for number, group in enumerate(groups)]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name}_{number}" for number, name in enumerate(names)]
