"""The one schedule that depends on more than the step: torch's `ReduceLROnPlateau`."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass
class Plateau:
    mode: str
    drop: float
    patience: int
    threshold: float
    cooldown: int
    floor: float
    start: float  # the end of the warm-up, before which metrics say little

    def __post_init__(self) -> None:
        self.resume(None)

    def resume(self, progress: tuple[float, float, int, int] | None) -> None:
        """Go on from what `progress()` gave, or start afresh."""
        start = 1.0, math.inf if self.mode == "min" else -math.inf, 0, 0
        self.factor, self.best, self.bad, self.cooling = progress or start

    def __call__(self, step: float) -> float:
        return self.factor

    def observe(self, metric: float, step: float) -> None:
        if step < self.start:
            return
        lower, higher = self.best * (1 - self.threshold), self.best * (1 + self.threshold)
        if metric < lower if self.mode == "min" else metric > higher:
            self.best, self.bad = metric, 0
        else:
            self.bad += 1
        if self.cooling > 0:
            self.cooling, self.bad = self.cooling - 1, 0
        if self.bad > self.patience:
            self.factor, self.cooling, self.bad = max(self.factor * self.drop, self.floor), self.cooldown, 0

    def has_waited(self, step: float) -> bool:
        """Whether no metric has come, though the warm-up has been over for most of the steps."""
        return step > 2 * self.start and math.isinf(self.best) and not self.bad and self.factor == 1

    def progress(self) -> tuple[float, float, int, int]:
        return self.factor, self.best, self.bad, self.cooling
