"""The registry of schedules, and reading and writing a recipe's list of them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from .._errors import fold, under
from ..schedules.time import Clock
from . import schedulers
from .plugins import OpenRegistry, require_dataclass
from .schedule import SchedulerHparams
from .scheduling import Timetable

ENTRY_POINT_GROUP = "optim_hparams.schedulers"


class SchedulerRegistry(OpenRegistry[SchedulerHparams]):
    """Each schedule's dataclass, by name: `scheduler_registry["cosine_decay"](t_warmup="5%")`."""

    def __init__(self, built_in: dict[str, type[SchedulerHparams]]) -> None:
        super().__init__("schedule", ENTRY_POINT_GROUP, built_in)
        self._aliases = {fold(f"{key}_with_warmup"): key for key in built_in if not key.startswith("constant")}
        self._aliases[fold("cosine_with_warmup")] = "cosine_decay"

    if TYPE_CHECKING:  # so that an editor shows the fields of a built-in key's dataclass
        # fmt: off
        @overload
        def __getitem__(self, name: Literal["constant"]) -> type[schedulers.ConstantHparams]: ...
        @overload
        def __getitem__(self, name: Literal["constant_with_warmup"]) -> type[schedulers.ConstantWithWarmupHparams]: ...
        @overload
        def __getitem__(self, name: Literal["linear_decay"]) -> type[schedulers.LinearDecayHparams]: ...
        @overload
        def __getitem__(self, name: Literal["cosine_decay"]) -> type[schedulers.CosineDecayHparams]: ...
        @overload
        def __getitem__(self, name: Literal["polynomial"]) -> type[schedulers.PolynomialHparams]: ...
        @overload
        def __getitem__(self, name: Literal["step"]) -> type[schedulers.StepHparams]: ...
        @overload
        def __getitem__(self, name: Literal["multistep"]) -> type[schedulers.MultiStepHparams]: ...
        @overload
        def __getitem__(self, name: Literal["exponential"]) -> type[schedulers.ExponentialHparams]: ...
        @overload
        def __getitem__(self, name: Literal["cosine_warmrestart"]) -> type[schedulers.CosineWarmRestartHparams]: ...
        @overload
        def __getitem__(self, name: Literal["inv_sqrt"]) -> type[schedulers.InverseSqrtHparams]: ...
        @overload
        def __getitem__(self, name: Literal["wsd"]) -> type[schedulers.WarmupStableDecayHparams]: ...
        @overload
        def __getitem__(self, name: Literal["piecewise"]) -> type[schedulers.PiecewiseHparams]: ...
        @overload
        def __getitem__(self, name: Literal["plateau"]) -> type[schedulers.PlateauHparams]: ...
        @overload
        def __getitem__(self, name: str) -> type[SchedulerHparams]: ...
        def __getitem__(self, name: str) -> type[SchedulerHparams]: ...
        # fmt: on

    def _as_entry(self, key: str, cls: Any) -> type[SchedulerHparams]:
        if not (isinstance(cls, type) and issubclass(cls, SchedulerHparams)):
            raise TypeError(f"expected a subclass of SchedulerHparams that defines factor(step, run), got {cls!r}")
        if cls.factor is SchedulerHparams.factor and cls._shape is SchedulerHparams._shape:
            raise TypeError(f"{cls.__name__} must define factor(step, run)")
        require_dataclass(cls)
        return cls


scheduler_registry = SchedulerRegistry(schedulers.BUILT_IN)


def register_scheduler(name: str, cls: type[SchedulerHparams]) -> type[SchedulerHparams]:
    """Make a schedule available to recipes, flags and the JSON Schema.

    Args:
        name: Its key. One that is taken, in any spelling, is an error. A built-in one is replaced, with a warning.
        cls: A dataclass that derives from `SchedulerHparams` and defines `factor(step, run)`.
    """
    return scheduler_registry._register(name, cls)


def read_schedules(data: Any) -> list[SchedulerHparams]:
    """The schedules in a section, which may be empty, or hold one or a list."""
    if data is None or data == {}:
        return []
    if isinstance(data, str | Mapping) or not isinstance(data, Sequence):
        return [scheduler_registry._read(data)]
    schedules = []
    for index, item in enumerate(data):
        with under(index):
            schedules.append(scheduler_registry._read(item))
    return schedules


def write_schedules(schedules: Sequence[SchedulerHparams]) -> Any:
    written = list(map(scheduler_registry._write, schedules))
    return written[0] if len(written) == 1 else written or None


def schedule_path(schedules: Sequence[SchedulerHparams], index: int) -> list[Any]:
    return [*([index] if len(schedules) > 1 else []), scheduler_registry._key_of(schedules[index])]


def timetable(schedules: Sequence[SchedulerHparams], clock: Clock) -> Timetable:
    tracks, plateaus = [], []
    for index, hparams in enumerate(schedules):
        with under(*(path := schedule_path(schedules, index))):
            track, its_plateaus = hparams._track(clock)
        tracks.append(track._replace(path=tuple(path)))
        plateaus += its_plateaus
    return Timetable(tracks, plateaus, clock, {unit for hparams in schedules for unit in hparams._units()})
