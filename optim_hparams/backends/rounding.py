"""Rounding to 16 bits, in the operations that programs are made of, so that all back ends round alike.

Integers are 32 bits wide and wrap around.
"""

from __future__ import annotations

import torch

from ..rules.value import Value, where

_FP16_SMALLEST_NORMAL = 2.0**-14


def wrap_int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


def _integer(op: str, x: Value, y: Value | int) -> Value:
    if isinstance(y, int):
        y = Value("integer", kind="int", detail=wrap_int32(y))
    return Value(op, (x, y), "int")


def _high_bits(x: Value, shift: int) -> Value:
    return _integer("and", _integer("shift_right", x, shift), 2 ** (32 - shift) - 1)


def _scramble(x: Value) -> Value:
    """MurmurHash3's finaliser."""
    x = _integer("int_mul", _integer("xor", x, _high_bits(x, 16)), 0x85EBCA6B)
    x = _integer("int_mul", _integer("xor", x, _high_bits(x, 13)), 0xC2B2AE35)
    return _integer("xor", x, _high_bits(x, 16))


def _noise(stream: int) -> Value:
    """16 random bits that depend only on the tensor's seed, the element's index and `stream`."""
    counter = _integer("int_add", Value("index", kind="int"), Value("seed", kind="int"))
    if stream >= 2:
        counter = _integer("int_add", counter, stream // 2 * 0x9E3779B9)
    word = _scramble(counter)
    return _high_bits(word, 16) if stream % 2 else _integer("and", word, 0xFFFF)


def _drop_bits(x: Value, noise: Value, count: int) -> Value:
    bits = _integer("int_add", Value("to_bits", (x,), "int"), noise)
    rounded = Value("from_bits", (_integer("and", bits, -(2**count)),))
    return where(x != x, float("nan"), rounded)  # the addition can carry a NaN's payload into its sign


def nearest(x: Value, dtype: torch.dtype) -> Value:
    """The closest number that `dtype` holds, ties to even."""
    return Value("round_bfloat16" if dtype == torch.bfloat16 else "round_float16", (x,))


def stochastic(x: Value, dtype: torch.dtype, stream: int) -> Value:
    """One of the two neighbours that `dtype` holds, such that the mean is `x`."""
    if dtype == torch.bfloat16:
        return _drop_bits(x, _noise(stream), 16)
    # fp16's subnormals are spaced like its smallest normals, so they are rounded up there.
    lift = where(abs(x) < _FP16_SMALLEST_NORMAL, where(x < 0, -_FP16_SMALLEST_NORMAL, _FP16_SMALLEST_NORMAL), 0.0)
    return _drop_bits(x + lift, _high_bits(_noise(stream), 3), 13) - lift
