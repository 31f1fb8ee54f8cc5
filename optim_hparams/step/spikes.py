"""Telling a spike in the gradient norm from the norms before it, as OLMo-core does."""

from __future__ import annotations

import math

import numpy as np

from .jobs import Policy


class NormWindow:
    """The latest finite norms. Those of skipped steps count too, so that a lasting rise is accepted in time."""

    def __init__(self) -> None:
        self.norms: list[float] = []

    def limit(self, policy: Policy) -> float:
        """The largest norm that is no spike. There is none until half a window is known."""
        recent = np.array(self.norms[-policy.spike_window :])
        if policy.spike_sigma is None or len(recent) < max(2, policy.spike_window // 2):
            return math.inf
        return float(recent.mean() + policy.spike_sigma * recent.std(ddof=1))

    def add(self, norm: float, policy: Policy) -> None:
        if math.isfinite(norm):
            self.norms = [*self.norms, norm][-policy.spike_window :]
