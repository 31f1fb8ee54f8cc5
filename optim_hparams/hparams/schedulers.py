"""One dataclass per schedule. The formulas are in docs/schedules.md."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Union

from torch.optim import Optimizer

from .._errors import ConfigError, fold, under
from ..schedules import Scheduler, shapes
from ..schedules.shapes import Schedule
from ..schedules.time import Clock, parse_time
from .base import CheckedHparams, annotations_of, described
from .registry import Registry

TimeText = Union[str, int]  # noqa: UP007  # yahp takes no `X | Y`

_FINAL = "Factor at the end."
_GAMMA = "What each drop multiplies the factor by."
_END = "When the schedule ends."


@dataclass(kw_only=True)
class SchedulerHparams(CheckedHparams):
    """A schedule: a linear warm-up, then a shape."""

    t_warmup: TimeText = described("Length of the warm-up.", "0ba")
    alpha_warmup: float = described("Factor at the start of the warm-up.", 0.0)

    def __post_init__(self) -> None:
        for name, annotation in annotations_of(type(self)).items():
            if annotation == TimeText:
                with under(name):
                    setattr(self, name, standard_time(getattr(self, name)))
        super().__post_init__()
        self._require_at_least(0, "alpha_warmup", "alpha", "alpha_i", "alpha_f", "gamma", "power")
        self._require_at_least(1, "t_mult")

    def initialize_object(
        self,
        optimizer: Optimizer,
        total_steps: int | None = None,
        steps_per_epoch: int | None = None,
        batch_size: int | None = None,
        tokens_per_batch: int | None = None,
    ) -> Scheduler:
        """A scheduler for `optimizer`. The other arguments convert times to steps."""
        clock = Clock(total_steps, steps_per_epoch, batch_size, tokens_per_batch)
        return Scheduler(optimizer, self._schedule(clock), total_steps=clock.total_steps)

    def _schedule(self, clock: Clock) -> Schedule:
        warmup = self._steps(clock, "t_warmup")
        if clock.total_steps is not None and warmup > clock.total_steps:
            message = f"the warm-up ({warmup:g} steps) is longer than the run ({clock.total_steps} steps)"
            warnings.warn(message, stacklevel=2)
        first = getattr(self, "alpha_i", getattr(self, "alpha", 1.0))
        return partial(shapes.warmed_up, warmup, self.alpha_warmup, first, self._shape(clock, warmup))

    def _shape(self, clock: Clock, warmup: float) -> Schedule:
        raise NotImplementedError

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
    return text if text[-1].isalpha() or text[-1] == "%" else f"{amount}ba"


@dataclass(kw_only=True)
class ConstantHparams(SchedulerHparams):
    """`alpha` until `t_max`, then 1."""

    alpha: float = described("The factor.", 1.0)
    t_max: TimeText = described("When the factor returns to 1.", "1dur")

    def _shape(self, clock: Clock, warmup: float) -> Schedule:
        return partial(shapes.constant, self.alpha, math.inf if self.alpha == 1 else self._steps(clock, "t_max"))


@dataclass(kw_only=True)
class ConstantWithWarmupHparams(SchedulerHparams):
    """`alpha` for good."""

    alpha: float = described("The factor.", 1.0)

    def _shape(self, clock: Clock, warmup: float) -> Schedule:
        return partial(shapes.constant, self.alpha, math.inf)


@dataclass(kw_only=True)
class _DecayHparams(SchedulerHparams):
    t_max: TimeText = described(_END, "1dur")
    alpha_f: float = described(_FINAL, 0.0)


@dataclass(kw_only=True)
class LinearDecayHparams(_DecayHparams):
    """A straight line from `alpha_i` to `alpha_f`."""

    alpha_i: float = described("Factor after the warm-up.", 1.0)

    def _shape(self, clock: Clock, warmup: float) -> Schedule:
        return partial(shapes.linear, self.alpha_i, self.alpha_f, warmup, self._steps(clock, "t_max"))


@dataclass(kw_only=True)
class CosineDecayHparams(_DecayHparams):
    """Half a cosine from 1 to `alpha_f`."""

    def _shape(self, clock: Clock, warmup: float) -> Schedule:
        return partial(shapes.cosine, self.alpha_f, warmup, self._steps(clock, "t_max"))


@dataclass(kw_only=True)
class PolynomialHparams(_DecayHparams):
    """A power of the time left, from 1 to `alpha_f`."""

    power: float = described("The exponent.", 2.0)

    def _shape(self, clock: Clock, warmup: float) -> Schedule:
        return partial(shapes.polynomial, self.power, self.alpha_f, warmup, self._steps(clock, "t_max"))


@dataclass(kw_only=True)
class WarmupStableDecayHparams(_DecayHparams):
    """1, then a straight line to `alpha_f` over the last `t_decay`."""

    t_decay: TimeText = described("Length of the final decay.", example="10%")

    def _shape(self, clock: Clock, warmup: float) -> Schedule:
        end = self._steps(clock, "t_max")
        return partial(shapes.stable_then_linear, self.alpha_f, end - self._steps(clock, "t_decay"), end)


@dataclass(kw_only=True)
class StepHparams(SchedulerHparams):
    """A drop every `step_size`, counted from step 0."""

    step_size: TimeText = described("Time between drops.", example="30ep")
    gamma: float = described(_GAMMA, 0.1)

    def _shape(self, clock: Clock, warmup: float) -> Schedule:
        return partial(shapes.stepped, self.gamma, self._period(clock, "step_size"))


@dataclass(kw_only=True)
class MultiStepHparams(SchedulerHparams):
    """A drop at each milestone, counted from step 0."""

    milestones: list[TimeText] = described("When to drop.", example=["50%", "75%"])
    gamma: float = described(_GAMMA, 0.1)

    def __post_init__(self) -> None:
        super().__post_init__()
        with under("milestones"):
            self.milestones = list(map(standard_time, self.milestones))

    def _shape(self, clock: Clock, warmup: float) -> Schedule:
        with under("milestones"):
            return partial(shapes.multistep, self.gamma, list(map(clock.steps, self.milestones)))


@dataclass(kw_only=True)
class ExponentialHparams(SchedulerHparams):
    """A smooth decay by `gamma` each `decay_period`."""

    gamma: float = described("What each period multiplies the factor by.", example=0.9)
    decay_period: TimeText = described("Length of a period.", "1ep")

    def _shape(self, clock: Clock, warmup: float) -> Schedule:
        return partial(shapes.exponential, self.gamma, warmup, self._period(clock, "decay_period"))


@dataclass(kw_only=True)
class CosineWarmRestartHparams(SchedulerHparams):
    """Half cosines from 1 to `alpha_f`, again and again."""

    t_0: TimeText = described("Length of the first cycle.", example="10ep")
    t_mult: float = described("How many times longer each cycle is than the last.", 1.0)
    alpha_f: float = described("Factor at the end of each cycle.", 0.0)

    def _shape(self, clock: Clock, warmup: float) -> Schedule:
        return partial(shapes.cosine_restarts, self.alpha_f, warmup, self._period(clock, "t_0"), self.t_mult)


@dataclass(kw_only=True)
class InverseSqrtHparams(SchedulerHparams):
    """One over the root of the step, scaled to 1 at the end of the warm-up."""

    def _shape(self, clock: Clock, warmup: float) -> Schedule:
        return partial(shapes.inverse_sqrt, warmup)


def _make_registry(classes: dict[str, type[SchedulerHparams]]) -> Registry[SchedulerHparams]:
    registry: Registry[SchedulerHparams] = Registry("schedule")
    registry._loaded.update(classes)
    registry._keys.update({fold(key): key for key in classes})
    registry._aliases.update({fold(f"{key}_with_warmup"): key for key in classes if not key.startswith("constant")})
    registry._aliases[fold("cosine_with_warmup")] = "cosine_decay"
    return registry


scheduler_registry = _make_registry(
    {
        "constant": ConstantHparams,
        "constant_with_warmup": ConstantWithWarmupHparams,
        "linear_decay": LinearDecayHparams,
        "cosine_decay": CosineDecayHparams,
        "polynomial": PolynomialHparams,
        "step": StepHparams,
        "multistep": MultiStepHparams,
        "exponential": ExponentialHparams,
        "cosine_warmrestart": CosineWarmRestartHparams,
        "inv_sqrt": InverseSqrtHparams,
        "wsd": WarmupStableDecayHparams,
    }
)


def read_schedules(data: Any) -> list[SchedulerHparams]:
    """From nothing, one schedule, or a list of them."""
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


def multiply(schedules: Sequence[SchedulerHparams], clock: Clock) -> Schedule | None:
    factors = []
    for index, hparams in enumerate(schedules):
        with under(*schedule_path(schedules, index)):
            factors.append(hparams._schedule(clock))
    return partial(shapes.product, factors) if factors else None
