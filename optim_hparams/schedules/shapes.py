"""Schedules as pure functions. Each takes the step last, so `functools.partial` makes one that pickles."""

from __future__ import annotations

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
    return math.sqrt(max(warmup, 1) / max(step, warmup, 1))


def stable_then_linear(final: float, start: float, end: float, step: float) -> float:
    return 1.0 if step < start else linear(1.0, final, start, end, step)
