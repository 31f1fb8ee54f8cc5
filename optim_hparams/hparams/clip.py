"""The `clip` section."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Optional

from .._decode import decode
from .._errors import ConfigError, under
from ..optim import Clip
from .base import CheckedHparams, described, from_data
from .schedule import SchedulerHparams
from .schedule_registry import read_schedules, schedule_path, scheduler_registry, write_schedules

_SPIKE_HELP = "If set, skip a step whose norm is this many standard deviations above the latest norms' mean."
_ACROSS_HELP = "world if the ranks hold different parameters, or rank if each trains its own model. Unset: replicas."


@dataclass
class ClipHparams(CheckedHparams):
    """Gradient clipping."""

    hparams_registry = {"scheduler": scheduler_registry}  # noqa: RUF012

    type: str = described("norm, per_param, value or adaptive.", Clip.type)
    threshold: float = described("The limit; 0 turns clipping off.", Clip.threshold)
    exclude: list[str] = described("Globs of parameters that are neither counted nor scaled.", [])
    scheduler: Optional[list[SchedulerHparams]] = described("Scales the threshold over the run.", None)  # noqa: UP045
    spike_sigma: Optional[float] = described(_SPIKE_HELP, None)  # noqa: UP045
    spike_window: int = described("How many of the latest norms a spike is judged against.", Clip.spike_window)
    across: Optional[str] = described(_ACROSS_HELP, None)  # noqa: UP045
    split: list[str] = described("Globs of the parameters that differ across the ranks. Empty: all do.", [])

    def __post_init__(self) -> None:
        with under("scheduler"):
            self.scheduler = read_schedules(self.scheduler) or None
            for index, schedule in enumerate(self.scheduler or ()):
                if schedule.field != "lr" or schedule.only or not schedule._can_scale_clip():
                    problem = (
                        "here a schedule is a factor on the threshold, so it has no field, groups, values or metric"
                    )
                    raise ConfigError(problem, schedule_path(self.scheduler or (), index))
                if key := schedule._key_that_gives_zero():
                    problem = "at 0, it takes the threshold to 0, which would erase every gradient. Set it above 0"
                    raise ConfigError(problem, [*schedule_path(self.scheduler or (), index), key])
        super().__post_init__()
        checked = Clip(self.type, self.threshold, self.exclude, self.spike_sigma, self.spike_window, self.across)
        self.type, self.across = checked.type, checked.across  # type: ignore[assignment]

    def initialize_object(self) -> Clip:
        """The plain `Clip` for an optimizer with named parameters. Only a recipe's scheduler applies `scheduler`."""
        spikes = self.spike_sigma, self.spike_window
        return Clip(self.type, self.threshold, self.exclude, *spikes, self.across, self.split or None)


def read_clip(data: Any) -> ClipHparams | None:
    """A bare number is a global norm."""
    if data is None or isinstance(data, ClipHparams):
        return data
    if isinstance(data, Clip):
        data = vars(data)
    if isinstance(data, Mapping):
        return from_data(ClipHparams, data) if data else None
    return ClipHparams(threshold=decode(data, float))


def write_clip(clip: ClipHparams) -> dict[str, Any]:
    return {**clip._values(), "scheduler": write_schedules(clip.scheduler or ())}
