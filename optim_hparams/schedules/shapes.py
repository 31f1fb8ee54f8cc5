"""Schedules as pure functions. Each takes the step last, so `functools.partial` makes one that pickles."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence

Schedule = Callable[[float], float]


def _progress(start: float, end: float, step: float) -> float:
    return 1.0 if end <= start else min(1.0, (step - start) / (end - start))


def _power(base: float, exponent: float) -> float:
    try:
        return float(base**exponent)
    except OverflowError:
        return math.inf


def warmed_up(warmup: float, start: float, first: float, shape: Schedule, step: float) -> float:
    """A straight line from `start` to `first`, then the shape."""
    if step >= warmup:
        return shape(step)
    return start + (first - start) * step / warmup


def product(schedules: Sequence[Schedule], step: float) -> float:
    return math.prod((schedule(step) for schedule in schedules), start=1.0)


def constant(alpha: float, end: float, step: float) -> float:
    return alpha if step < end else 1.0


def linear(initial: float, final: float, start: float, end: float, step: float) -> float:
    progress = _progress(start, end, step)
    return (1 - progress) * initial + progress * final


def cosine(final: float, start: float, end: float, step: float) -> float:
    return final + (1 - final) * (1 + math.cos(math.pi * _progress(start, end, step))) / 2


def polynomial(power: float, final: float, start: float, end: float, step: float) -> float:
    return final + (1 - final) * (1 - _progress(start, end, step)) ** power


def stepped(gamma: float, period: float, step: float) -> float:
    return _power(gamma, step // period)


def multistep(gamma: float, milestones: Sequence[float], step: float) -> float:
    return _power(gamma, sum(step >= milestone for milestone in milestones))


def exponential(gamma: float, start: float, period: float, step: float) -> float:
    return _power(gamma, (step - start) / period)


def cosine_restarts(final: float, start: float, length: float, growth: float, step: float) -> float:
    elapsed = step - start
    if growth == 1:
        return cosine(final, 0, length, elapsed % length)
    while elapsed >= length:
        elapsed, length = elapsed - length, length * growth
    return cosine(final, 0, length, elapsed)


def inverse_sqrt(warmup: float, step: float) -> float:
    """Pickles name this: see `migrate/pickles.py`."""
    return math.sqrt(max(warmup, 1) / max(step, warmup, 1))


def stable_then_linear(final: float, start: float, end: float, step: float) -> float:
    """Pickles name this: see `migrate/pickles.py`."""
    return 1.0 if step < start else linear(1.0, final, start, end, step)


# From the progress of a transition to the share of it that is done.
EASINGS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: progress,
    "cosine": lambda progress: (1 - math.cos(math.pi * progress)) / 2,
    "sqrt": math.sqrt,
    "step": lambda progress: 0.0,
}


def piecewise(easing: str, times: Sequence[float], levels: Sequence[float], step: float) -> float:
    """Level before the first time and after the last."""
    after = bisect.bisect_right(times, step)
    if after in (0, len(times)):
        return levels[max(after - 1, 0)]
    done = EASINGS[easing](_progress(times[after - 1], times[after], step))
    return (1 - done) * levels[after - 1] + done * levels[after]


def held(period: float, shape: Schedule, step: float) -> float:
    """The value at the start of each period, throughout it."""
    return shape(step // period * period)


def whole_cosine_restarts(final: float, start: float, length: float, growth: float, step: float) -> float:
    """As in Composer, each cycle is rounded down to whole steps before the next one grows from it."""
    elapsed, length = step - start, max(math.floor(length), 1)
    while elapsed >= length and (longer := math.floor(length * growth)) > length:
        elapsed, length = elapsed - length, longer
    return cosine(final, 0, length, elapsed % length)


def shifted_inverse_sqrt(final: float, start: float, scale: float, step: float) -> float:
    return final + (1 - final) * math.sqrt(scale / (scale + max(step - start, 0)))


def cooled_down(final: float, start: float, length: float, shape: Schedule, step: float) -> float:
    return shape(step) if step < start else linear(shape(start), final, start, start + length, step)
