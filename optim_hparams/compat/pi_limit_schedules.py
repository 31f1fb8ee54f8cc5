"""pi-limit's schedules. `step()` applies the value for the current count, and then counts."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch.optim import Optimizer

from .._errors import ConfigError
from ..migrate import pickles
from ..schedules import shapes
from ..schedules.shapes import Schedule


class _Counter:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._count = 0

    def step(self) -> None:
        self._apply(self._schedule(self._count))
        self._count += 1

    def state_dict(self) -> dict[str, int]:
        return {"count": self._count}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self._count = state_dict["count"]
        self._apply(self._schedule(max(self._count - 1, 0)))

    def _apply(self, value: float) -> None:
        raise NotImplementedError


class _LearningRate(_Counter):
    """Drives an object's `lr`, or a torch optimizer's groups in proportion."""

    def __init__(self, optimizer: Any, schedule: Schedule) -> None:
        super().__init__(schedule)
        self.optimizer = optimizer
        self._ratios: list[float] = []
        if not hasattr(optimizer, "lr"):
            base = _base_lr(optimizer)
            self._ratios = [float(g["lr"]) / base if base else g.get("lr_mult", 1.0) for g in optimizer.param_groups]
        self._apply(schedule(0))

    def getlr(self) -> float:
        """The lr that the next `step()` applies."""
        return self._schedule(self._count)

    def _apply(self, value: float) -> None:
        if hasattr(self.optimizer, "lr"):
            self.optimizer.lr = value
        for ratio, group in zip(self._ratios, getattr(self.optimizer, "param_groups", ())):
            group["lr"] = value * ratio


def _base_lr(optimizer: Any) -> float:
    """The lr that groups are in proportion to: the optimizer's own if its groups use it, else the first group's."""
    if hasattr(optimizer, "lr"):
        return optimizer.lr
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch optimizer or an object with `lr`, got a {type(optimizer).__name__}")
    default, rates = float(optimizer.defaults["lr"]), [float(group["lr"]) for group in optimizer.param_groups]
    is_used = default in rates or any("lr_mult" in group for group in optimizer.param_groups)
    return default if is_used and default else next(filter(None, rates), 0.0)


def _length(name: str, steps: float) -> float:
    if not steps > 0:
        raise ConfigError(f"must be above 0, got {steps}", [name])
    return steps


def _between(low: float, high: float, shape: Schedule, step: float) -> float:
    return low + (high - low) * shape(step)


class InfLinearLR(_LearningRate):
    """From `lr0` to 0 over `totalsteps`, where it stays."""

    def __init__(self, optimizer: Any, totalsteps: int, lr0: float) -> None:
        super().__init__(optimizer, partial(shapes.linear, lr0, 0.0, 0, _length("totalsteps", totalsteps)))


class InfCosineAnnealingLR(_LearningRate):
    """Half a cosine from `lr_max` to `lr_min` over `T_max`, where it stays."""

    def __init__(self, optimizer: Any, T_max: int, lr_max: float, lr_min: float = 0) -> None:
        shape = partial(shapes.cosine, 0.0, 0, _length("T_max", T_max))
        super().__init__(optimizer, partial(_between, lr_min, lr_max, shape))


class InfExpAnnealingLR(_LearningRate):
    """`lr_max * exp(lnbase * count)`."""

    def __init__(self, optimizer: Any, lnbase: float, lr_max: float) -> None:
        super().__init__(optimizer, partial(_between, 0.0, lr_max, partial(shapes.exponential, math.exp(lnbase), 0, 1)))


class InfMultiStepLR:
    """Multiplies the optimizer's current lr by `gamma`, in the `step()` whose count is a milestone."""

    def __init__(self, optimizer: Any, milestones: Iterable[int], gamma: float) -> None:
        self.optimizer, self.milestones, self.gamma = optimizer, sorted(set(milestones)), gamma
        _base_lr(optimizer)  # which refuses what has no lr
        self._count, self._first_lr = 0, self._current()

    def getlr(self) -> float:
        """The lr that the next `step()` applies."""
        return self._current() * (self.gamma if self._count in self.milestones else 1)

    def step(self) -> None:
        if self._count in self.milestones:
            self._scale(self.gamma)
        self._count += 1

    def state_dict(self) -> dict[str, float]:
        return {"count": self._count, "lr": self._current()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._count = state_dict["count"]
        drops = sum(milestone < self._count for milestone in self.milestones)
        if current := self._current():
            self._scale(state_dict.get("lr", self._first_lr * self.gamma**drops) / current)

    def _current(self) -> float:
        """The object's `lr`, or that of the first group that trains, at multiplier 1."""
        if hasattr(self.optimizer, "lr"):
            return self.optimizer.lr
        return next((float(g["lr"]) / (g.get("lr_mult") or 1) for g in self.optimizer.param_groups if g["lr"]), 0.0)

    def _scale(self, factor: float) -> None:
        if hasattr(self.optimizer, "lr"):
            self.optimizer.lr *= factor
            return
        for group in self.optimizer.param_groups:
            group["lr"] *= factor

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickles.of_inf_multi_step_lr(state))


class MultiStepGClip(_Counter):
    """A clip threshold, times `gamma` at each milestone.

    Attributes:
        gclip: The current threshold, to assign to an optimizer's `gclip`.
    """

    def __init__(self, gclip: float, milestones: Iterable[int], gamma: float) -> None:
        if not gamma > 0:
            raise ConfigError(f"must be above 0, or it would turn clipping off; got {gamma}", ["gamma"])
        super().__init__(partial(_between, 0.0, gclip, partial(shapes.multistep, gamma, list(milestones))))
        self.gclip = gclip

    def _apply(self, value: float) -> None:
        self.gclip = value
