"""The `LRScheduler` that applies a schedule."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .shapes import Schedule

FORMAT_VERSION = 1


class Scheduler(LRScheduler):
    """Sets each group's lr to its `initial_lr` times a factor that depends only on the step.

    Args:
        optimizer: Any torch optimizer.
        schedule: From the step to the factor. With None, lr is left to whoever else sets it.
        clip_schedule: From the step to the factor on the clip threshold, for an optimizer that clips.
        total_steps: The run's length, kept as `max_steps` for the trainer to read.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        schedule: Schedule | None = None,
        clip_schedule: Schedule | None = None,
        total_steps: int | None = None,
    ) -> None:
        self._schedule, self._clip_schedule = schedule, clip_schedule
        self.max_steps = total_steps  # Accelerate would stop a scheduler that has a `total_steps`
        self._has_lost_schedule = False  # until the next step, if the loaded run had a schedule and this has none
        if schedule is not None and any(group.get("lr") is None for group in optimizer.param_groups):
            raise ValueError(f"this {type(optimizer).__name__} has no lr for a schedule to scale")
        if schedule is not None:
            _detach_default_lr(optimizer)
        super().__init__(optimizer)
        self._watch_optimizer()

    def factor(self, step: int) -> float:
        """The factor for update number `step`; the first is 0."""
        if step < 0:
            raise ValueError(f"steps count from 0, got {step}")
        return 1.0 if self._schedule is None else self._schedule(step)

    def clip_factor(self, step: int) -> float:
        """The factor on the clip threshold for update number `step`."""
        return 1.0 if self._clip_schedule is None else self._clip_schedule(step)

    def get_lr(self) -> list[float | Tensor]:
        groups = self.optimizer.param_groups
        if self._schedule is None and not self._has_lost_schedule:
            return [group["lr"] for group in groups]
        for group in groups:
            if "initial_lr" not in group:
                group["initial_lr"] = float(group["lr"])
                _detach_default_lr(self.optimizer)
        self.base_lrs = [group["initial_lr"] for group in groups]
        factor = self.factor(self.last_epoch)
        return [float(base) * factor for base in self.base_lrs]

    def step(self, epoch: int | None = None) -> None:
        self._has_lost_schedule = False
        super().step(epoch)
        self._apply_clip()

    def state_dict(self) -> dict[str, Any]:
        """Only the position: the shape comes from the recipe, and the base lr from the optimizer."""
        return {"format_version": FORMAT_VERSION, "last_epoch": self.last_epoch, "sets_lr": self._schedule is not None}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        version, step = state_dict.get("format_version", FORMAT_VERSION), state_dict.get("last_epoch")
        if version != FORMAT_VERSION:
            raise ValueError(
                f"the scheduler's checkpoint has format version {version!r}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade optim_hparams to load it"
            )
        if not isinstance(step, int) or step < 0:
            raise ValueError(f"a scheduler's state_dict has a step count under `last_epoch`, but this has {step!r}")
        self.last_epoch, self._step_count = step, step + 1
        self._has_lost_schedule = self._schedule is None and bool(state_dict.get("sets_lr"))
        self._apply()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._watch_optimizer()

    def _apply(self) -> None:
        for group, lr in zip(self.optimizer.param_groups, self.get_lr()):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(float(lr))
            else:
                group["lr"] = lr
        self._last_lr = self.get_lr()
        self._apply_clip()

    def _apply_clip(self) -> None:
        if self._clip_schedule is not None:
            self.optimizer.clip_factor = self.clip_factor(self.last_epoch)  # type: ignore[attr-defined]

    def _watch_optimizer(self) -> None:
        if self._schedule is not None:
            self.optimizer.register_step_pre_hook(_weakly(self._adopt_new_groups))
        self.optimizer.register_load_state_dict_post_hook(_weakly(self._reapply_if_resumed))

    def _adopt_new_groups(self) -> None:
        """A group added since the last `step` follows the schedule from its first update."""
        if len(self.optimizer.param_groups) != len(self.base_lrs):
            self._apply()

    def _reapply_if_resumed(self) -> None:
        """So that it does not matter whether the optimizer or the scheduler is loaded first."""
        if self.last_epoch > 0 or self._has_lost_schedule:
            self._apply()


def _detach_default_lr(optimizer: Optimizer) -> None:
    """A tensor lr is scheduled in place, which must not reach the default that later groups start from."""
    if isinstance(optimizer.defaults.get("lr"), Tensor):
        optimizer.defaults["lr"] = optimizer.defaults["lr"].clone()


def _weakly(method: Callable[[], None]) -> Callable[..., None]:
    """A hook that does not keep the scheduler, and with it the optimizer's memory, in a cycle."""
    reference = weakref.WeakMethod(method)

    @torch._disable_dynamo
    def hook(*_: Any) -> None:
        if (alive := reference()) is not None:
            alive()

    return hook
