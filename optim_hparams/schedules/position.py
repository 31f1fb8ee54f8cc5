"""How far a run has come, in steps, samples and tokens, across changes of the batch size."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass
class Position:
    """Converts between a run's steps and the samples or tokens that it has seen.

    Attributes:
        per_step: How many `samples` and `tokens` a step takes, where that is known.
        unit: The one of those that the run is measured in, if any.
    """

    per_step: dict[str, int] = field(default_factory=dict)
    unit: str | None = None
    _surplus: dict[str, float] = field(default_factory=dict)  # over what the steps so far would take at this size

    def seen(self, step: int) -> dict[str, float]:
        return {unit: step * size + self._surplus.get(unit, 0) for unit, size in self.per_step.items()}

    def exact(self, step: int) -> float:
        """The point of the schedule. After a change of size it may lie between two steps."""
        surplus = self._surplus.get(self.unit or "", 0)
        return max(step + surplus / self.per_step[self.unit or ""], 0) if surplus else step

    def resume(self, step: int, seen: Mapping[str, float]) -> int:
        """The step to go on from, given the saved one."""
        if self.unit is not None and self.unit in seen:
            step = round(seen[self.unit] / self.per_step[self.unit])
        self._surplus = {unit: seen[unit] - step * size for unit, size in self.per_step.items() if unit in seen}
        return step
