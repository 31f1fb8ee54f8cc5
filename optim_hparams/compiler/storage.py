"""How state is held: as plain floats, in bf16, or in 8 bits.

An 8-bit code is a tiny float with three mantissa bits. Its exponent counts up from a base that a block of 64 codes
shares. A block that has a finite negative value spends one bit on the sign and four on the exponent. Any other block,
such as one of squares, spends five on the exponent. As in IEEE 754, the lowest exponent steps evenly down to 0 and the
highest stands for inf and NaN. Every code is exact in bf16.

A block's 16-bit scale is its base exponent, plus 256 if it is signed.
"""

from __future__ import annotations

import torch

from ..rules.value import Per, Value, minimum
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


def _either(portable: Bits, with_subnormals: Bits) -> Bits:
    """Two ways to the same bits. The second is shorter, but meets subnormal numbers, which are slow on some CPUs."""
    return Bits("either", portable, with_subnormals)


def _literal(number: float) -> Value:
    """Written into the kernel. A plain float would come from the ledger, which the self-check fills with noise."""
    return Value("literal", detail=number, per=Per.ELEMENT)


def _power_of_two(exponent: Bits) -> Value:
    return ((exponent + 127) << 23).as_float()


def _decode(code: Bits, scale: Bits) -> Value:
    return _either(_decode_by_adding(code, scale), _decode_by_multiplying(code, scale)).as_float()


def _decode_by_adding(code: Bits, scale: Bits) -> Bits:
    sign_bit, origin = (scale >> 1) & 0x80, (scale & 0xFF) << 23
    sign = code & sign_bit
    level = code ^ sign
    shifted = level << _DROPPED
    normal = shifted + origin
    # Within the lowest exponent, the second term is the smaller one, and reaches 0.
    size = normal.at_most(bits_of((normal.as_float() - origin.as_float()) * _literal(2.0)))
    return choose_bits(level < _non_finite_level(sign_bit), size, shifted | _INFINITY) | (sign << 24)


def _decode_by_multiplying(code: Bits, scale: Bits) -> Bits:
    """In fp32's lowest exponents, a code is its value over 2^base. That power needs two factors to fit."""
    is_unsigned = scale < 256
    tiny = (Bits("signed_byte", code) << _DROPPED) & choose_bits(is_unsigned, 0x0FF00000, 0x87F00000)
    finite = tiny.as_float() * _literal(2.0**120) * abs(_power_of_two(scale - 120))  # the flag has become a sign
    is_finite = abs(tiny.as_float()) < choose_bits(is_unsigned, 0xF8 << _DROPPED, 0x78 << _DROPPED).as_float()
    return choose_bits(is_finite, bits_of(finite), tiny | _INFINITY)


def _encode(x: Value, random: Bits | int) -> tuple[Bits, Bits]:
    # Adding 1 to the exponent takes inf and NaN out of the range of their sign, so that they spoil no scale.
    raised = bits_of(x) + 2**23
    negative = _either(Bits("block_max", raised + 2**31), Bits("block_max_unsigned", raised) + 2**31)
    peak = Bits("block_max", raised).at_least(negative).at_least(2**23)
    is_signed = choose_bits(negative < 2**23 + 1, 0, 1)
    top = (peak + (2**_DROPPED - 1 - 2**23)) >> 23  # the peak's exponent if it is rounded up
    base = (top - 30 + (is_signed << 4)).at_least(1)
    sign_bit = is_signed << 7

    x = Value("hold", (x,))  # while the block's maxima are found, a kernel keeps this and nothing else
    level = _either(_level_by_subtracting(x, base, sign_bit, random), _level_by_multiplying(x, base, sign_bit, random))
    # In a signed block, a negative value gets its sign. A comparison gives NaN none, whose own differs between
    # processors. In any other, a positive value stays above 0, since a rule may divide by its root.
    is_marked = (bits_of(x) ^ (is_signed << 31)).as_float() > _literal(0.0)
    return choose_bits(is_marked, (level + sign_bit).at_least(1), level), base | (is_signed << 8)


def _level_by_subtracting(x: Value, base: Bits, sign_bit: Bits, random: Bits | int) -> Bits:
    size, origin, infinite = bits_of(x) & 0x7FFFFFFF, base << 23, _non_finite_level(sign_bit)
    normal = size.at_least(bits_of(size.as_float() * _literal(0.5) + origin.as_float()))
    level = (normal - origin + random) >> _DROPPED
    return choose_bits(size < _INFINITY, level, choose_bits(x == x, infinite, infinite + 1))


def _level_by_multiplying(x: Value, base: Bits, sign_bit: Bits, random: Bits | int) -> Bits:
    """2^-base is split so that the two products round where `_level_by_subtracting` does."""
    first, infinite = (base - 126).at_least(1), _non_finite_level(sign_bit) << _DROPPED
    tiny = minimum(abs(x) * _power_of_two(first * -1) * _power_of_two(first - base), infinite.as_float())
    tiny = Value("minimum_of_numbers", (tiny, (infinite + 2**_DROPPED).as_float()))  # which replaces NaN
    return (bits_of(tiny) + random) >> _DROPPED
