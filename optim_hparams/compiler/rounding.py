"""Rounding to 16 bits."""

from __future__ import annotations

import math

import numpy as np
import torch

from ..rules.value import Value, where
from .bits import Bits, bits_of, choose_bits, noise

COMPENSATION = "compensation"  # the state in which Kahan rounding keeps what the weight has lost

_FP16_SMALLEST_NORMAL = 2.0**-14
_ONE, _MULTIPLIER, _MIXING_SHIFT, _HALF = map(np.uint64, (1, 0x9E3779B97F4A7C15, 29, 32))


def nearest(x: Value, dtype: torch.dtype) -> Value:
    """The closest number that `dtype` holds, ties to even."""
    return Value("round_bfloat16" if dtype == torch.bfloat16 else "round_float16", (x,))


def stochastic(x: Value, dtype: torch.dtype, stream: int) -> Value:
    """One of the two neighbours that `dtype` holds, such that the mean is `x`."""
    if dtype == torch.bfloat16:
        return _drop_bits(x, noise(stream), 16)
    # fp16's subnormals are spaced like its smallest normals, so they are rounded up there.
    lift = where(abs(x) < _FP16_SMALLEST_NORMAL, where(x < 0, -_FP16_SMALLEST_NORMAL, _FP16_SMALLEST_NORMAL), 0.0)
    return _drop_bits(x + lift, noise(stream).high_bits(3), 13) - lift


def seeds_for(seeds: np.ndarray, positions: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """32 bits for each tensor, from its group's seed, its position and its step count. Replicas get the same."""
    for part in (_ONE, positions.astype(np.uint64), counts.astype(np.uint64), _ONE):
        seeds = (seeds + part) * _MULTIPLIER
        seeds ^= seeds >> _MIXING_SHIFT
    return seeds >> _HALF


def remainder(exact: Value, rounded: Value) -> Value:
    return where(abs(rounded) < math.inf, exact - rounded, 0.0)


def _drop_bits(x: Value, random: Bits, count: int) -> Value:
    raised = bits_of(x) + choose_bits(x != x, 0, random)  # the addition could carry a NaN's payload into its sign
    return (raised & -(2**count)).as_float()
