"""The base of the schedules' dataclasses."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Union

from torch.optim import Optimizer

from .._decode import field_type
from .._errors import ConfigError, choose, fold, under
from ..schedules import Scheduler, shapes
from ..schedules.plateau import Plateau
from ..schedules.shapes import Schedule
from ..schedules.time import Clock, parse_time
from ..schedules.tracks import EXEMPT, Track
from .base import CheckedHparams, annotations_of, described
from .scheduling import Timetable

TimeText = Union[str, int]  # noqa: UP007  # yahp takes no `X | Y`


class Run(NamedTuple):
    """What a schedule's `factor` may need to know.

    Attributes:
        warmup: The length of the warm-up, in steps.
        total_steps: The run's length, if it is known.
        steps: Converts a time, such as `8ep` or `10%`, to steps.
    """

    warmup: float
    total_steps: int | None
    steps: Callable[[str | float], float]


@dataclass(kw_only=True)
class SchedulerHparams(CheckedHparams):
    """A schedule: a linear warm-up, then a shape. A subclass of your own defines `factor`."""

    _listed_last = ("field", "only", "t_hold", "round_warmup_up")
    _words: ClassVar[dict[str, tuple[str, ...]]] = {}  # the choices of each field that takes one of a few words

    t_warmup: TimeText = described("Length of the warm-up.", "0ba")
    alpha_warmup: float = described("Factor at the start of the warm-up.", 0.0)
    field: str = described("The number of the optimizer that is scheduled, such as weight_decay or beta1.", "lr")
    only: list[str] = described("Names of the group rules whose groups are scheduled. Empty: all groups.", [])
    t_hold: TimeText = described("If above 0, the factor changes only this often, such as each 1ep.", "0ba")
    round_warmup_up: bool = described("Round a warm-up that is a share of the run up, as transformers does.", False)

    if TYPE_CHECKING:  # a class from the registry has fields that only its key tells

        def __init__(self, **fields: Any) -> None: ...
        def __getattr__(self, field: str) -> Any: ...

    def __post_init__(self) -> None:
        for name in self._time_fields():
            with under(name):
                if field_type(annotations_of(type(self))[name]).is_list:
                    setattr(self, name, list(map(standard_time, self._decode(name, getattr(self, name)))))
                elif getattr(self, name) is not None or not field_type(annotations_of(type(self))[name]).is_optional:
                    setattr(self, name, standard_time(getattr(self, name)))
        super().__post_init__()
        for name, words in self._words.items():
            with under(name):
                setattr(self, name, choose(name, getattr(self, name), words))
        self._require_at_least(0, "alpha_warmup", "alpha", "alpha_i", "alpha_f", "gamma", "power")
        self._require_at_least(1, "t_mult")
        self.field = "lr" if fold(self.field) == "lr" else self.field

    def factor(self, step: float, run: Run) -> float:
        """The factor for update number `step`, once the warm-up is over."""
        raise NotImplementedError(f"{type(self).__name__} is built in: use the scheduler's `factor`")

    def initialize_object(
        self,
        optimizer: Optimizer,
        total_steps: int | None = None,
        steps_per_epoch: int | None = None,
        batch_size: int | None = None,
        tokens_per_batch: int | None = None,
    ) -> Scheduler:
        """A scheduler for `optimizer`. The other arguments convert times to steps. `only` picks groups by `name`."""
        clock = Clock(total_steps, steps_per_epoch, batch_size, tokens_per_batch)
        track, plateaus = self._track(clock)
        decays = optimizer.defaults.get("weight_decay")
        labels = []
        for group in optimizer.param_groups:
            name, is_exempt = str(group.get("name")), decays and not group.get("weight_decay")
            labels.append([name, EXEMPT] if is_exempt else [name])
        return Timetable([track], plateaus, clock, self._units()).scheduler(optimizer, labels)

    def _track(self, clock: Clock) -> tuple[Track, list[Plateau]]:
        warmup = self._steps(clock, "t_warmup")
        if self.round_warmup_up and (share := parse_time(self.t_warmup)).unit == "dur" and clock.total_steps:
            warmup = math.ceil(clock.total_steps * float(share.amount))
        if clock.total_steps is not None and warmup > clock.total_steps:
            message = f"the warm-up ({warmup:g} steps) is longer than the run ({clock.total_steps} steps)"
            warnings.warn(message, stacklevel=2)
        shape = self._shape(clock, warmup)
        schedule: Schedule = partial(shapes.warmed_up, warmup, self.alpha_warmup, self._first(shape, warmup), shape)
        if period := self._steps(clock, "t_hold"):
            schedule = partial(shapes.held, period, schedule)
        corners = [warmup]
        for time in self._all_times():
            with suppress(ConfigError):  # the shape has asked for those that it needs
                corners.append(clock.steps(time))
        is_absolute = getattr(self, "values", None) is not None
        track = Track(schedule, self.field, tuple(self.only), is_absolute, tuple(corners))
        return track, [shape] if isinstance(shape, Plateau) else []

    def _shape(self, clock: Clock, warmup: float) -> Schedule:
        return partial(self.factor, run=Run(warmup, clock.total_steps, clock.steps))

    def _first(self, shape: Schedule, warmup: float) -> float:
        """The factor that the warm-up rises to."""
        return getattr(self, "alpha_i", getattr(self, "alpha", 1.0))

    @classmethod
    def _time_fields(cls) -> list[str]:
        return [name for name, kind in annotations_of(cls).items() if field_type(kind).items == (str, int)]

    def _all_times(self) -> list[str]:
        given = (getattr(self, name) for name in self._time_fields())
        return [time for value in given for time in (value if isinstance(value, list) else [value]) if time]

    def _units(self) -> set[str]:
        return {parse_time(time).unit for time in self._all_times()}

    def _can_scale_clip(self) -> bool:
        return getattr(self, "values", None) is None

    def _steps(self, clock: Clock, name: str) -> float:
        with under(name):
            return clock.steps(getattr(self, name))

    def _period(self, clock: Clock, name: str) -> float:
        if (steps := self._steps(clock, name)) == 0:
            raise ConfigError(f"{getattr(self, name)} is 0 steps, and a period must be longer", [name])
        return steps

    def _key_that_gives_zero(self) -> str | None:
        if parse_time(self.t_warmup).amount and self.alpha_warmup == 0:
            return "alpha_warmup"
        return next((key for key in ("alpha", "alpha_i", "alpha_f", "gamma") if getattr(self, key, 1) == 0), None)


def standard_time(time: Any) -> str:
    """A checked time as text, with `ba` after a bare number."""
    amount, _ = parse_time(time)
    text = str(time).strip()
    if text[-1].isalpha() or text[-1] == "%":
        return text
    return f"{amount if amount < 10**30 else text}ba"  # more digits could not be read again
