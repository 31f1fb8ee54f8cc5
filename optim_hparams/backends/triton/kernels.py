"""The Triton code that does not depend on the rule."""

import functools
from typing import Any

import triton
import triton.language as tl

from ..addresses import NUMBERS
from .spelling import define

_NUMBERS = tl.constexpr(NUMBERS)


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
def wrapped_sum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.add(x, y, sanitize_overflow=False)


@triton.jit
def masked(mask: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(mask, x, 0)


@triton.jit
def tensor_of(table: tl.tensor, width: tl.constexpr, tensors: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    """Search the table's first column, which holds each tensor's first chunk."""
    low, high = tensors * 0, tensors
    while high - low > 1:
        middle = (low + high) // 2
        is_later = tl.load(table + middle.to(tl.int64) * width) <= chunk
        low, high = tl.where(is_later, middle, low), tl.where(is_later, high, middle)
    return low.to(tl.int64)


@triton.jit(do_not_specialize=["width"])
def add_chunks(table: tl.tensor, width: tl.tensor, per_chunk: tl.tensor, ledger: tl.tensor, columns: tl.tensor) -> None:
    """Each program adds up one sum of one tensor. No atomics, so the result is the same on every run."""
    entry, tensors = table + tl.program_id(0).to(tl.int64) * width, tl.num_programs(0).to(tl.int64)
    values = per_chunk + tl.program_id(1) * tl.load(table + tensors * width)
    start, stop = tl.load(entry), tl.load(entry + width)
    partial = tl.zeros((256,), tl.float64)
    while start < stop:
        index = start + tl.arange(0, 256)
        partial += tl.load(values + index, mask=index < stop, other=0)
        start += 256
    tl.store(ledger + tl.load(entry + _NUMBERS) + tl.load(columns + tl.program_id(1)), tl.sum(partial, 0))


@functools.cache
def define_kernel(source: str) -> Any:
    return triton.jit(define(source, "kernel", globals()), do_not_specialize=["tensors", "everyone", "width"])
