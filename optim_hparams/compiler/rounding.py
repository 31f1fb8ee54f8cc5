"""Rounding to 16 bits."""

from __future__ import annotations

import math

import torch

from ..rules.value import Value, where
from .bits import Bits, bits_of, choose_bits, noise

COMPENSATION = "compensation"  # the state in which Kahan rounding keeps what the weight has lost

_FP16_SMALLEST_NORMAL = 2.0**-14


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


def remainder(exact: Value, rounded: Value) -> Value:
    return where(abs(rounded) < math.inf, exact - rounded, 0.0)


def _drop_bits(x: Value, random: Bits, count: int) -> Value:
    raised = bits_of(x) + choose_bits(x != x, 0, random)  # the addition could carry a NaN's payload into its sign
    return (raised & -(2**count)).as_float()
