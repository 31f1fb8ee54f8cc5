"""From a recipe's schedules to a scheduler."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch.optim import Optimizer, Rprop

from .._errors import under
from ..optim import FusedOptimizer
from ..schedules import Scheduler, shapes
from ..schedules.plateau import Plateau
from ..schedules.position import Position
from ..schedules.shapes import Schedule
from ..schedules.time import Clock
from ..schedules.tracks import Track, check_ranges, check_targets, drivers_of, warn_of_overruled

_COUNTED = {"tok": "tokens", "sp": "samples"}


class Timetable(NamedTuple):
    """Schedules whose times have been converted to steps."""

    tracks: list[Track]
    plateaus: list[Plateau]
    clock: Clock
    units: Collection[str]  # that the run's times are written in
    clip: Schedule | None = None

    def scheduler(self, optimizer: Optimizer, labels: Sequence[Collection[str]], *path: str) -> Scheduler:
        """`labels` has, for each group, the names that `only` may use. `path` leads to the schedules, for errors."""
        groups = optimizer.param_groups
        of_all = [track.schedule for track in self.tracks if track[1:4] == ("lr", (), False)]
        others = [track for track in self.tracks if track[1:4] != ("lr", (), False)]
        with under(*path):
            check_targets(groups, labels, others)
            for group, rules in zip(groups, labels):
                check = partial(_check_group, optimizer, group)
                check_ranges(group, drivers_of(group, rules, others), others, self.clock.total_steps, check)
        warn_of_overruled(groups, labels, others)
        for member in getattr(optimizer, "_members", [optimizer]):
            if isinstance(member, Rprop) and of_all:
                problem = "Rprop reads its lr only at the first step, so the schedule does no more than scale that one"
                warnings.warn(problem, stacklevel=4)
        sizes = {"tokens": self.clock.tokens_per_batch, "samples": self.clock.batch_size}
        per_step = {unit: size for unit, size in sizes.items() if size is not None}
        unit = next((name for short, name in _COUNTED.items() if short in self.units and name in per_step), None)
        return Scheduler(
            optimizer, partial(shapes.product, of_all) if of_all else None, self.clip, self.clock.total_steps,
            tracks=others, labels=labels, plateaus=self.plateaus, position=Position(per_step, unit),
        )  # fmt: skip


def _check_group(optimizer: Optimizer, group: Mapping[str, Any], changed: Mapping[str, Any]) -> None:
    for member in getattr(optimizer, "_members", [optimizer]):
        if isinstance(member, FusedOptimizer) and any(group is candidate for candidate in member.param_groups):
            member._validate(changed)
