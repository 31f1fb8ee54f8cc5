"""Warnings about a training loop that does not drive its scheduler as the schedule needs."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from torch.optim import Optimizer

from .plateau import Plateau

_UPDATES_TO_JUDGE_BY = 200  # more than Lightning's lr finder takes by default, under a scheduler of its own
_MOST_UPDATES_A_STEP = 10  # a few are deliberate, as in PPO's inner epochs


@dataclass
class Pace:
    """How often the optimizer and the scheduler have stepped in this process."""

    updates: int = 0
    steps: int = 0
    has_overrun: bool = False

    def after_update(self, optimizer: Optimizer, step: int, max_steps: int | None, plateaus: Sequence[Plateau]) -> None:
        """`step` is the schedule's position."""
        self.updates += 1
        if self.updates == _UPDATES_TO_JUDGE_BY and self.steps * _MOST_UPDATES_A_STEP <= self.updates:
            warnings.warn(
                f"the optimizer has taken {self.updates} steps, and the scheduler only {self.steps}. "
                "Call scheduler.step() after each optimizer step, even if the schedule's times are in epochs",
                stacklevel=2,
            )
        if max_steps is None:
            return
        if step == max_steps // 2 and any(plateau.has_waited(step) for plateau in plateaus):
            message = "half of the run is over, and the `plateau` schedule has had no metric"
            warnings.warn(f"{message}. Call scheduler.observe(metric) after each validation", stacklevel=2)
        if step > max_steps and not self.has_overrun:
            self.has_overrun = True
            if all(group.get("lr") == 0 for group in optimizer.param_groups):
                message = f"the schedule ended at step {max_steps} with an lr of 0, so further steps train nothing"
                warnings.warn(f"{message}. Raise max_duration, or total_steps", stacklevel=2)
