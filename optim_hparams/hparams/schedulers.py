"""One dataclass per schedule. The formulas are in docs/schedules.md."""

import math
import warnings
from dataclasses import dataclass, make_dataclass
from functools import partial
from typing import Any, ClassVar, Optional

from .._errors import ConfigError, under
from ..schedules import shapes
from ..schedules.plateau import Plateau
from ..schedules.shapes import Schedule
from ..schedules.time import Clock
from .base import described
from .schedule import SchedulerHparams, TimeText

# ruff: noqa: UP045  # yahp takes no `X | None`


_FINAL = "Factor at the end."
_GAMMA = "What each drop multiplies the factor by."
_FROM_STEP_0 = "The decay counts from step 0, and the warm-up hides its start, as in timm."
_FACTORS = "The factor at each time."
_END = "When the schedule ends."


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

    from_step_0: bool = described(_FROM_STEP_0, False)

    def _shape(self, clock: Clock, warmup: float) -> Schedule:
        return partial(shapes.cosine, self.alpha_f, 0 if self.from_step_0 else warmup, self._steps(clock, "t_max"))


@dataclass(kw_only=True)
class PolynomialHparams(_DecayHparams):
    """A power of the time left, from 1 to `alpha_f`."""

    power: float = described("The exponent.", 2.0)
    from_step_0: bool = described(_FROM_STEP_0, False)

    def _shape(self, clock: Clock, warmup: float) -> Schedule:
        start = 0 if self.from_step_0 else warmup
        return partial(shapes.polynomial, self.power, self.alpha_f, start, self._steps(clock, "t_max"))


@dataclass(kw_only=True)
class WarmupStableDecayHparams(_DecayHparams):
    """1, then a fall to `alpha_f` over the last `t_decay`."""

    t_decay: TimeText = described("Length of the final decay.", example="10%")
    shape: str = described("Of the decay: linear, cosine or sqrt.", "linear")

    _words: ClassVar = {"shape": ("linear", "cosine", "sqrt")}

    def _shape(self, clock: Clock, warmup: float) -> Schedule:
        end = self._steps(clock, "t_max")
        start = end - self._steps(clock, "t_decay")
        shape = partial(shapes.piecewise, self.shape, (start, end), (1.0, self.alpha_f))
        if start < warmup:
            warnings.warn(
                f"wsd's decay begins at step {start:g}, before the warm-up ends at step {warmup:g}, so the factor "
                f"jumps to {shape(warmup):.3g} there. Shorten t_decay or t_warmup",
                stacklevel=2,
            )
        return shape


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
    whole_steps: bool = described("Round each cycle down to whole steps, as Composer does.", False)

    def _shape(self, clock: Clock, warmup: float) -> Schedule:
        restarts = shapes.whole_cosine_restarts if self.whole_steps else shapes.cosine_restarts
        return partial(restarts, self.alpha_f, warmup, self._period(clock, "t_0"), self.t_mult)


@dataclass(kw_only=True)
class InverseSqrtHparams(SchedulerHparams):
    """One over the root of the time, scaled to 1 at the end of the warm-up, with an optional cooldown."""

    t_scale: Optional[TimeText] = described("The time scale of the decay. Unset: the length of the warm-up.", None)
    alpha_f_decay: float = described("The factor that the decay tends to.", 0.0)
    t_cooldown: TimeText = described("Length of a final straight line to alpha_f_cooldown.", "0ba")
    alpha_f_cooldown: float = described("Factor at the end of the cooldown.", 0.0)
    t_max: TimeText = described("When the cooldown ends.", "1dur")

    def _shape(self, clock: Clock, warmup: float) -> Schedule:
        start, scale = (warmup, self._period(clock, "t_scale")) if self.t_scale else (max(warmup, 1),) * 2
        shape = partial(shapes.shifted_inverse_sqrt, self.alpha_f_decay, start, scale)
        if not (length := self._steps(clock, "t_cooldown")):
            return shape
        cooldown = max(self._steps(clock, "t_max") - length, warmup)
        return partial(shapes.cooled_down, self.alpha_f_cooldown, cooldown, length, shape)


@dataclass(kw_only=True)
class PiecewiseHparams(SchedulerHparams):
    """Through `factors`, or absolute `values`, at the times `at`."""

    at: list[TimeText] = described("The times, in order.", example=[0, "10%"])
    factors: Optional[list[float]] = described(_FACTORS, None)
    values: Optional[list[float]] = described("In place of factors, the value itself at each time.", None)
    shape: str = described("Between the times: linear, cosine or step.", "linear")

    _words: ClassVar = {"shape": ("linear", "cosine", "step")}

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.factors is None) == (self.values is None):
            raise ConfigError("give either `factors` or `values`, with one number for each time in `at`")
        key, levels = ("values", self.values) if self.factors is None else ("factors", self.factors)
        if not levels or len(levels) != len(self.at):
            raise ConfigError(f"expected one number for each of the {len(self.at)} times in `at`", [key])
        if min(levels) < 0 and (key == "factors" or self.field == "lr"):
            raise ConfigError(f"must be at least 0, got {min(levels):g}", [key])

    @classmethod
    def dump(cls, *args: Any, **kwargs: Any) -> None:
        """yahp's template shows examples of required fields only, and one without `factors` would not load."""
        example = ("factors", list[float], described(_FACTORS, [0.0, 1.0]))
        with_example: Any = make_dataclass(cls.__name__, [example], bases=(cls,), kw_only=True)
        super(PiecewiseHparams, with_example).dump(*args, **kwargs)

    def _times(self, clock: Clock) -> list[float]:
        with under("at"):
            times = list(map(clock.steps, self.at))
            if times != sorted(times):
                raise ConfigError(
                    f"the times must be in order, but they are the steps {', '.join(map('{:g}'.format, times))}"
                )
        return times

    def _shape(self, clock: Clock, warmup: float) -> Schedule:
        return partial(shapes.piecewise, self.shape, self._times(clock), self.factors or self.values or ())

    def _first(self, shape: Schedule, warmup: float) -> float:
        return shape(warmup)

    def _key_that_gives_zero(self) -> str | None:
        return "factors" if 0 in (self.factors or ()) else super()._key_that_gives_zero()


@dataclass(kw_only=True)
class PlateauHparams(SchedulerHparams):
    """A drop whenever the metric that `scheduler.observe` is fed has stopped improving."""

    mode: str = described("min if a lower metric is better, else max.", "min")
    factor: float = described(_GAMMA, 0.1)  # type: ignore[assignment]  # torch's name
    patience: int = described("How many metrics without improvement are let pass.", 10)
    threshold: float = described("The share by which a metric must beat the best.", 1e-4)
    cooldown: int = described("How many metrics after a drop are not counted.", 0)
    alpha_f: float = described("The lowest factor.", 0.0)

    _words: ClassVar = {"mode": ("min", "max")}

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_at_least(0, "factor", "patience", "threshold", "cooldown")
        if self.factor >= 1:
            raise ConfigError(f"must be below 1, got {self.factor:g}", ["factor"])

    def _shape(self, clock: Clock, warmup: float) -> Schedule:
        return Plateau(self.mode, self.factor, self.patience, self.threshold, self.cooldown, self.alpha_f, warmup)

    def _can_scale_clip(self) -> bool:
        return False


BUILT_IN: dict[str, type[SchedulerHparams]] = {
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
    "piecewise": PiecewiseHparams,
    "plateau": PlateauHparams,
}
