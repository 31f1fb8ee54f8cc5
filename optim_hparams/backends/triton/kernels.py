"""The Triton code that does not depend on the rule."""

import functools
from typing import Any

import triton
import triton.language as tl

from ..source import define


@triton.jit
def from_bfloat16(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def to_bfloat16(x: tl.tensor) -> tl.tensor:
    """The upper half of a number that is already rounded."""
    return (x.to(tl.float32).to(tl.int32, bitcast=True) >> 16).to(tl.int16)


@triton.jit
def round_bfloat16(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.int32, bitcast=True)
    rounded = tl.add(bits, 0x7FFF + ((bits >> 16) & 1), sanitize_overflow=False) & -0x10000
    return tl.where(x != x, 0x7FC00000, rounded).to(tl.float32, bitcast=True)


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    """For float64."""
    return ((x.to(tl.int64, bitcast=True) >> 52) & 0x7FF) != 0x7FF


@triton.jit
def sum_spans(values: tl.tensor, spans: tl.tensor, sums: tl.tensor) -> None:
    """Each program adds up one span of `values`. No atomics, so the result is the same on every run."""
    span = tl.program_id(0)
    start = tl.load(spans + 2 * span)
    stop = tl.load(spans + 2 * span + 1)
    partial = tl.zeros((1024,), tl.float64)
    while start < stop:
        index = start + tl.arange(0, 1024)
        partial += tl.load(values + index, mask=index < stop, other=0)
        start += 1024
    tl.store(sums + span, tl.sum(partial, 0))


@functools.cache
def define_kernel(source: str) -> Any:
    return triton.jit(define(source, "kernel", globals()))
