"""How state is held: as plain floats, in bf16, or in 8 bits.

An 8-bit code is a tiny float with three mantissa bits. Its exponent counts up from a base that a block of 64 codes
shares. A block that has a finite negative value spends one bit on the sign and four on the exponent. Any other block,
such as one of squares, spends five on the exponent. As in IEEE 754, the lowest exponent steps evenly down to 0 and the
highest stands for inf and NaN. Every code is exact in bf16.

A block's 16-bit scale is its base exponent, plus 256 if it is signed.
"""

from __future__ import annotations

import torch

from ..rules.value import Value
from . import rounding
from .bits import Bits, bits_of, choose_bits, dither
from .program import Operand, load

_DROPPED = 20  # of fp32's 23 mantissa bits
_INFINITY = 0x7F800000


def operands(name: str, dtype: torch.dtype) -> tuple[Operand, ...]:
    """The tensors that hold a state. 8-bit ones have other names, so that no other optimizer takes them for floats."""
    if dtype != torch.uint8:
        return (Operand(name, dtype),)
    return Operand(f"{name}_codes", torch.uint8), Operand(f"{name}_scales", torch.int16, per_block=True)


def read(name: str, dtype: torch.dtype) -> Value:
    held = operands(name, dtype)
    return load(held[0]) if dtype != torch.uint8 else _decode(*(Bits("load", detail=operand) for operand in held))


def written(name: str, dtype: torch.dtype, value: Value, stream: int | None) -> dict[Operand, Value]:
    """What to store in each operand. Without a `stream` of random bits, `value` is rounded to nearest.

    A step always rounds stochastically, or a slow average would never move.
    """
    if dtype == torch.uint8:
        random = dither(stream, _DROPPED) if stream is not None else 2 ** (_DROPPED - 1)
        return {operand: bits.value for operand, bits in zip(operands(name, dtype), _encode(value, random))}
    if dtype == torch.bfloat16:
        value = rounding.nearest(value, dtype) if stream is None else rounding.stochastic(value, dtype, stream)
    return {Operand(name, dtype): value}


def _non_finite_level(sign_bit: Bits) -> Bits:
    """The lowest code, without its sign, that has the highest exponent."""
    return sign_bit ^ 0xF8


def _decode(code: Bits, scale: Bits) -> Value:
    sign_bit, origin = (scale >> 1) & 0x80, (scale & 0xFF) << 23
    sign = code & sign_bit
    level = code ^ sign
    shifted = level << _DROPPED
    normal = shifted + origin
    # Within the lowest exponent, the second term is the smaller one, and reaches 0.
    size = normal.at_most(bits_of((normal.as_float() - origin.as_float()) * 2.0))
    return (choose_bits(level < _non_finite_level(sign_bit), size, shifted | _INFINITY) | (sign << 24)).as_float()


def _encode(x: Value, random: Bits | int) -> tuple[Bits, Bits]:
    negative, positive = _largest(x, sign=2**31), _largest(x, sign=0)
    peak, is_signed = positive.at_least(negative), negative.at_most(1)
    top = (peak + (2**_DROPPED - 1)) >> 23  # the peak's exponent if it is rounded up
    base = (top - 30 + (is_signed << 4)).at_least(1)
    sign_bit, origin = is_signed << 7, base << 23

    x = Value("hold", (x,))  # while the block's maxima are found, a kernel keeps this and nothing else
    size = _size(x)
    normal = size.at_least(bits_of(size.as_float() * 0.5 + origin.as_float()))
    level = (normal - origin + random) >> _DROPPED
    # A rule may divide by the root of an unsigned state, so a value that is too small for its block stays above 0.
    level = level.at_least(size.at_most(is_signed ^ 1))
    level = level.at_most(choose_bits(x == x, _non_finite_level(sign_bit), _non_finite_level(sign_bit) + 1))
    # A comparison gives NaN no sign. Its sign bit differs between processors.
    return level | choose_bits(x < 0, sign_bit, 0), base | (is_signed << 8)


def _largest(x: Value, sign: int) -> Bits:
    """The size of the block's largest finite value that has this sign bit, or 0."""
    # Adding 1 to the exponent turns inf and NaN negative or tiny, so that they do not spoil their neighbours' scale.
    return Bits("block_max", bits_of(x) + (sign + 2**23)).at_least(2**23) - 2**23


def _size(x: Value) -> Bits:
    return bits_of(x) & 0x7FFFFFFF
