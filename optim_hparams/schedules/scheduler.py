"""The `LRScheduler` that applies schedules.

Each group keeps the base value of every scheduled field, and the scheduler sets the field to that times a factor. All
else follows from this one account: an outside edit moves the base, an added group brings its own, and a checkpoint
holds the bases in the optimizer and the position in the scheduler.
"""

from __future__ import annotations

import math
import numbers
import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._errors import brief, fold
from .._numbers import lr_in_effect
from .._torch import LAST_LRS, SCHEDULER_CALLS, disable_dynamo
from ..migrate import pickles
from . import accelerate, fields
from .finetuning import intercept_added_groups
from .pace import Pace
from .plateau import Plateau
from .position import Position
from .progress import Progress
from .shapes import Schedule
from .tracks import Driver, Labels, Track, drivers_of

_RESUME_TOLERANCE = 1e-6
_RESIZED_TOLERANCE = 0.02  # shares of the run are rounded to whole steps, whose size has changed


@dataclass
class _Account:
    """One group's schedules, with the values that they last wrote."""

    group: dict[str, Any]
    labels: Collection[str]
    drivers: dict[str, Driver]
    written: dict[str, float]  # what each field held when the scheduler last saw it, so that an edit shows


@dataclass
class _Resume:
    """The two halves of a checkpoint, which may come in either order. It lasts until the scheduler's next step."""

    progress: Progress | None = None  # the scheduler's
    saved_lrs: list[float] | None = None  # the optimizer's, until they have been compared with the schedule's


class Scheduler(LRScheduler):
    """Sets each group's lr to its `initial_lr` times a factor that depends on the step, and so for other fields.

    Args:
        optimizer: Any torch optimizer.
        schedule: From the step to the factor on every group's lr. With None, lr is left to whoever else sets it.
        clip_schedule: From the step to the factor on the clip threshold, for an optimizer that clips.
        total_steps: The run's length, kept as `max_steps` for the trainer to read.
        tracks: Schedules of other fields, or of some groups only.
        labels: For each group, the names that a track's `only` may use.
        plateaus: Those among the schedules that `observe` feeds.
        position: Converts between steps, samples and tokens.
    """

    _follows_accelerate = False

    def __init__(
        self,
        optimizer: Optimizer,
        schedule: Schedule | None = None,
        clip_schedule: Schedule | None = None,
        total_steps: int | None = None,
        *,
        tracks: Sequence[Track] = (),
        labels: Sequence[Collection[str]] = (),
        plateaus: Sequence[Plateau] = (),
        position: Position | None = None,
    ) -> None:
        self._schedule, self._clip_schedule = schedule, clip_schedule
        self.max_steps = total_steps  # Accelerate would stop a scheduler that has a `total_steps`
        self._tracks = [*([Track(schedule)] if schedule else []), *tracks]
        self._plateaus, self._position = list(plateaus), position or Position()
        self._resume = _Resume()
        if schedule is not None and any(group.get("lr") is None for group in optimizer.param_groups):
            raise ValueError(f"this {type(optimizer).__name__} has no lr for a schedule to scale")
        self.optimizer = optimizer
        self._accounts = [self._open(group, rules) for group, rules in zip(optimizer.param_groups, labels)]
        self._pace = Pace(steps=-1)  # torch's constructor takes a step of its own
        super().__init__(optimizer)
        self._watch_optimizer()

    @property
    def main_lr(self) -> float:
        """The lr of the first group whose multiplier is nearest to 1, which is the one to log."""
        groups = self.optimizer.param_groups
        return lr_in_effect(min(groups, key=lambda group: abs(group.get("lr_mult", 1.0) - 1)))

    @property
    def needs_metric(self) -> bool:
        """Whether there is a `plateau` schedule for `observe` to feed."""
        return bool(self._plateaus)

    @property
    def _is_scheduling(self) -> bool:
        return bool(self._tracks or self._clip_schedule)

    def factor(self, step: int) -> float:
        """The factor on every group's lr for update number `step`; the first is 0."""
        if step < 0:
            raise ValueError(f"steps count from 0, got {step}")
        return 1.0 if self._schedule is None else self._schedule(self._position.exact(step))

    def clip_factor(self, step: int) -> float:
        """The factor on the clip threshold for update number `step`."""
        return 1.0 if self._clip_schedule is None else self._clip_schedule(self._position.exact(step))

    def get_lr(self) -> list[float | Tensor]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self, epoch: int | None = None) -> None:
        if epoch is not None and (self.needs_metric or not isinstance(epoch, numbers.Integral)):
            raise TypeError(
                f"scheduler.step() takes no metric and no fraction of an epoch, but got {brief(epoch)}. "
                "Call it with no argument after each optimizer step. `plateau` gets its metric from scheduler.observe"
            )
        if self._follows_accelerate and accelerate.is_accumulating():
            return
        self._go_on_without_progress()
        self._resume = _Resume()
        self._take_in_edits()
        super().step(epoch)  # for its count and its warnings
        self._pace.steps += 1
        self._apply()

    def observe(self, metric: float | Tensor) -> None:
        """Feed the `plateau` schedule a validation metric. A drop takes effect at once."""
        if not self.needs_metric:
            raise RuntimeError("there is no `plateau` among the schedules, so the metric would have no effect")
        self._take_in_edits()
        for plateau in self._plateaus:
            plateau.observe(float(metric), self._position.exact(self.last_epoch))
        self._apply()

    def _set_base_lrs(self, lrs: Sequence[float]) -> None:
        """Go on as if these had been configured."""
        for group, lr in zip(self.optimizer.param_groups, lrs):
            fields.set_value(group, "lr", lr)
            group.update({key: lr for key in ("initial_lr", "decay_lr") if key in group})
        self._apply()

    def state_dict(self) -> dict[str, Any]:
        """Only the position: the shapes come from the recipe, and the base values from the optimizer."""
        scheduled = [number for number, account in enumerate(self._accounts) if "lr" in account.drivers]
        lr_groups = None if scheduled and len(scheduled) == len(self._accounts) else scheduled
        plateaus = [plateau.progress() for plateau in self._plateaus]
        return Progress(self.last_epoch, self._position.seen(self.last_epoch), lr_groups, plateaus).saved()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A refused checkpoint changes nothing."""
        progress = Progress.read(state_dict)
        if progress.step and len(progress.plateaus) < len(self._plateaus):
            message = "the scheduler's checkpoint has no `plateaus`, or too few, so the plateau schedule starts afresh"
            warnings.warn(message, stacklevel=2)
        self._take_in_edits()
        self.last_epoch = self._position.resume(progress.step, progress.seen)
        setattr(self, SCHEDULER_CALLS, self.last_epoch + 1)
        for plateau, saved in zip(self._plateaus, [*progress.plateaus, *[None] * len(self._plateaus)]):
            plateau.resume(saved)
        self._resume.progress = progress
        self._go_on_from(progress)

    def _begin_resume(self, state_dict: dict[str, Any]) -> None:
        """Load ahead of the optimizer. Its earlier loads do not count: Accelerate makes one just to move the state."""
        self._resume = _Resume()
        self.load_state_dict(state_dict)

    def __repr__(self) -> str:
        return f"Scheduler(step={self.last_epoch}, max_steps={self.max_steps}, main_lr={self.main_lr:.4g})"

    if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

        def __getattr__(self, name: str) -> Any:
            if name != accelerate.PREPARED or not accelerate.has_several_processes():
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            self._follows_accelerate = True
            return True

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            pickles.of_scheduler(state, {cls.__name__: cls for cls in (Track, Position, Progress, _Resume)})
        )
        self._pace = Pace()
        self._watch_optimizer()

    def _open(self, group: dict[str, Any], labels: Collection[str]) -> _Account:
        account = _Account(group, labels, drivers_of(group, labels, self._tracks), {})
        for field in account.drivers:
            if fields.base_of(group, field) is None:
                fields.set_base(group, field, fields.value_of(group, field))
        if "lr" in account.drivers and isinstance(self.optimizer.defaults.get("lr"), Tensor):
            # A tensor lr is scheduled in place, which must not reach the default that later groups start from.
            self.optimizer.defaults["lr"] = self.optimizer.defaults["lr"].clone()
        return account

    def _update_accounts(self) -> list[_Account]:
        """Follow `param_groups`, and give the accounts that are new."""
        groups, accounts = self.optimizer.param_groups, self._accounts
        if len(groups) == len(accounts) and all(group is account.group for group, account in zip(groups, accounts)):
            return []
        known = {id(account.group): account for account in accounts}
        # Loading replaces each dict with a new one over the same parameters.
        labels = {tuple(map(id, account.group["params"])): account.labels for account in accounts}
        self._accounts = [
            known.get(id(group))
            or self._open(group, labels.get(tuple(map(id, group["params"])), _labels_of_added(group, self.optimizer)))
            for group in groups
        ]
        return [account for account in self._accounts if id(account.group) not in known]

    def _take_in_edits(self) -> None:
        """Keep in proportion what someone else has written to a scheduled field, as torch's schedulers do."""
        for account in self._accounts:
            for field, written in account.written.items():
                if fields.is_off(account.group, field) or (value := fields.value_of(account.group, field)) == written:
                    continue
                account.written[field], driver = value, account.drivers[field]
                if driver.values is None:
                    factor = driver.factor(self._position.exact(self.last_epoch))
                    fields.set_base(account.group, field, value / (factor or 1.0))  # at 0, it can only mean the base
                else:
                    message = f"{field} was changed from outside, but its schedule gives `values`, which replace that"
                    warnings.warn(f"{message}. With `factors`, the change would be kept in proportion", stacklevel=3)

    def _apply(self, accounts: Sequence[_Account] | None = None) -> None:
        self._update_accounts()
        step = self._position.exact(self.last_epoch)
        for account in self._accounts if accounts is None else accounts:
            group = account.group
            for field, driver in account.drivers.items():
                if fields.is_off(group, field):
                    continue
                if (base := fields.base_of(group, field)) is None:
                    fields.set_base(group, field, base := fields.value_of(group, field))
                fields.set_value(group, field, driver.value(base, step))
                account.written[field] = fields.value_of(group, field)
        groups = self.optimizer.param_groups
        self.base_lrs = [group.get("initial_lr", group["lr"]) for group in groups]
        setattr(self, LAST_LRS, [lr.clone() if isinstance(lr, Tensor) else lr for lr in self.get_lr()])
        if self._clip_schedule is not None:
            self.optimizer.clip_factor = self.clip_factor(self.last_epoch)  # type: ignore[attr-defined]

    def _watch_optimizer(self) -> None:
        if self._tracks:
            self.optimizer.register_step_pre_hook(weakly(self._before_step))
            self.optimizer.register_step_post_hook(weakly(self._after_step))
            self.optimizer.register_state_dict_pre_hook(weakly(self._take_in_edits))
        if any(fold(track.field) == "lr" for track in self._tracks):
            intercept_added_groups(self.optimizer, self._add_at_current_lr)
        self.optimizer.register_load_state_dict_post_hook(weakly(self._after_optimizer_load))

    def _add_at_current_lr(self, group: dict[str, Any]) -> None:
        if driver := drivers_of(group, _labels_of_added(group, self.optimizer), self._tracks).get("lr"):
            factor = driver.factor(self._position.exact(self.last_epoch))
            if factor == 0 and group["lr"] == 0:
                message = "a group was added with lr 0 while the schedule is at 0, so it will never train"
                warnings.warn(f"{message}. Give it an lr of its own, or add it later", stacklevel=3)
            group = {**group, "lr": group["lr"] / (factor or 1.0)}
        type(self.optimizer).add_param_group(self.optimizer, group)
        self._before_step()

    def _before_step(self) -> None:
        self._go_on_without_progress()
        if added := self._update_accounts():  # they follow the schedule from their first update
            self._apply(added)

    def _after_step(self) -> None:
        self._pace.after_update(self.optimizer, self.last_epoch, self.max_steps, self._plateaus)

    def _after_optimizer_load(self) -> None:
        self._update_accounts()
        for account in self._accounts:
            group = account.group
            bases = group.get(fields.UNSCHEDULED, {})
            for field in bases.keys() - account.drivers.keys():  # the saved run had a schedule that this one lacks
                fields.set_value(group, field, bases[field])
                group[fields.UNSCHEDULED] = {key: base for key, base in bases.items() if key in account.drivers}
            driven = (field for field in account.drivers if not fields.is_off(group, field))
            account.written = {field: fields.value_of(group, field) for field in driven}
        self._resume.saved_lrs = self._lrs()
        if self._resume.progress is not None:
            self._go_on_from(self._resume.progress)

    def _go_on_from(self, progress: Progress) -> None:
        """Set the fields for the loaded position. It runs again if the optimizer is loaded afterwards."""
        self._update_accounts()
        for number, account in enumerate(self._accounts):
            was_scheduled = progress.lr_groups is None or number in progress.lr_groups
            if was_scheduled and "lr" not in account.drivers and "initial_lr" in account.group:
                fields.set_value(account.group, "lr", float(account.group["initial_lr"]))
        self._apply()
        tolerance = _RESUME_TOLERANCE if progress.step == self.last_epoch else _RESIZED_TOLERANCE
        self._warn_if_lr_moved(tolerance, "the schedule or the run's length is not the saved run's")

    def _go_on_without_progress(self) -> None:
        """Catch up before a step, in case only the optimizer has been loaded."""
        if self._resume.saved_lrs is None:
            return
        if self._lrs() != self._resume.saved_lrs:  # the user has set the lr since, and expects it to move
            self._resume.saved_lrs = None
        self._take_in_edits()
        self._apply()
        cause = "the optimizer was loaded without the scheduler. Load the scheduler's state_dict too"
        self._warn_if_lr_moved(_RESUME_TOLERANCE, cause)

    def _warn_if_lr_moved(self, tolerance: float, cause: str) -> None:
        saved_lrs, self._resume.saved_lrs = self._resume.saved_lrs or [], None
        for saved, now in zip(saved_lrs, self._lrs()):
            if not math.isclose(saved, now, rel_tol=tolerance):
                message = f"the checkpoint was saved at lr {saved:.4g}, but step {self.last_epoch} has {now:.4g}"
                warnings.warn(f"{message}: {cause}", stacklevel=4)
                return

    def _lrs(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self.optimizer.param_groups]


def _labels_of_added(group: dict[str, Any], optimizer: Optimizer) -> Labels:
    """No rule made a group that was added during the run, so `only` matches its name, or a part of a plan's."""
    parts, default = (name := str(group.get("name"))).split("+"), optimizer.defaults.get("weight_decay")
    if default and "lr_mult" in group:  # it is from a plan, so its decay has the rules' multipliers in it
        return Labels([name, *parts], fields.unscheduled(group).get("weight_decay", default) / default)
    return Labels([name, *parts], float("no_decay" not in parts))


def weakly(method: Callable[[], None]) -> Callable[..., None]:
    """A hook that does not keep the scheduler, and with it the optimizer's memory, in a cycle."""
    reference = weakref.WeakMethod(method)

    @disable_dynamo
    def hook(*_: Any) -> None:
        if (alive := reference()) is not None:
            alive()

    return hook
