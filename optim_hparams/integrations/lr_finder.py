"""Lightning's lr finder, which writes one lr to all groups. Here that is the main lr, and the ratios stay."""

from __future__ import annotations

import weakref
from typing import Any

from ..schedules import fields
from ..schedules.scheduler import weakly

_FINDER = "lightning.pytorch.tuner.lr_finder"


class LrRatios:
    """`earlier` is that of the optimizer which this one replaces, as in the fit that follows `Tuner.lr_find`."""

    def __init__(self, trainer: Any, scheduler: Any, earlier: LrRatios | None) -> None:
        self._trainer, self._scheduler = weakref.ref(trainer), scheduler
        groups = scheduler.optimizer.param_groups
        self._main = min(range(len(groups)), key=lambda number: abs(groups[number].get("lr_mult", 1.0) - 1))
        self._bases = [fields.base_of(group, "lr") or 0.0 for group in groups]
        self._was_swept = False
        self._restored: list[Any] = []  # the lrs that the last checkpoint brought
        if earlier is not None and earlier._was_swept and len(earlier._bases) == len(groups):
            # The new lr has reached some groups. The others are to have what they had beside it in the search.
            found = earlier._around(self._bases[self._main])
            self._bases = [lr if new == old else new for new, old, lr in zip(self._bases, earlier._bases, found)]
            scheduler._set_base_lrs(self._bases)
        scheduler.optimizer.register_step_pre_hook(weakly(self._before_step))
        scheduler.optimizer.register_load_state_dict_post_hook(weakly(self._after_load))

    def _lrs(self) -> list[Any]:
        return [group.get("lr") for group in self._scheduler.optimizer.param_groups]

    def _around(self, main_lr: float) -> list[float]:
        return [base * (main_lr / (self._bases[self._main] or 1.0)) for base in self._bases]

    def _before_step(self) -> None:
        configs = trainer.lr_scheduler_configs if (trainer := self._trainer()) else ()
        for config in configs:
            if type(config.scheduler).__module__ == _FINDER:
                self._was_swept = True
                for group, lr in zip(self._scheduler.optimizer.param_groups, self._around(config.scheduler.lr[0])):
                    group["lr"] = lr

    def _after_load(self) -> None:
        self._restored = self._lrs()

    def take_suggestion(self) -> None:
        """After its search, the finder restores a checkpoint, and may then write the lr that it suggests."""
        if self._was_swept and self._lrs() != self._restored:
            self._scheduler._set_base_lrs(self._around(self._lrs()[self._main]))
        self._was_swept = False
