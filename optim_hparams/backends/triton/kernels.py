"""The Triton code that does not depend on the rule."""

import functools
from typing import Any

import triton
import triton.language as tl

from ..codegen import define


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
def masked(mask: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(mask, x, 0)


@triton.jit
def block_max(x: tl.tensor, size: tl.constexpr, block: tl.constexpr) -> tl.tensor:
    """For each element of `x`, the maximum of its block."""
    peaks = tl.max(tl.reshape(x, (size // block, block)), 1)
    return tl.reshape(tl.broadcast_to(peaks[:, None], (size // block, block)), (size,))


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
def add_chunks(table: tl.tensor, width: tl.tensor, per_chunk: tl.tensor, sums: tl.tensor) -> None:
    """Each program adds up one sum of one tensor. No atomics, so the result is the same on every run."""
    tensor, tensors = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    values = per_chunk + tl.program_id(1) * tl.load(table + tensors * width)
    start, stop = tl.load(table + tensor * width), tl.load(table + (tensor + 1) * width)
    partial = tl.zeros((256,), tl.float64)
    while start < stop:
        index = start + tl.arange(0, 256)
        partial += tl.load(values + index, mask=index < stop, other=0)
        start += 256
    tl.store(sums + tl.program_id(1) * tensors + tensor, tl.sum(partial, 0))


@functools.cache
def define_kernel(source: str) -> Any:
    return triton.jit(define(source, "kernel", globals()), do_not_specialize=["tensors"])
