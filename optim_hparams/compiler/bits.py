"""Symbolic 32-bit integers, in which rounding and storage are written so that all back ends agree to the bit."""

from __future__ import annotations

from collections.abc import Callable

from ..rules.value import Per, Value


def wrap_int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


def _operator(op: str) -> Callable[[Bits, Bits | int], Bits]:
    return lambda x, y: Bits(op, x, _as_bits(y))


class Bits:
    """A signed integer that wraps around. `>>` keeps the sign."""

    def __init__(self, op: str, *args: Bits | Value, detail: object = None) -> None:
        values = tuple(arg.value if isinstance(arg, Bits) else arg for arg in args)
        self.value: Value = Value(op, values, "int", detail, Per.ELEMENT)

    __add__, __sub__, __mul__ = _operator("int_add"), _operator("int_sub"), _operator("int_mul")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    at_least, at_most = _operator("int_max"), _operator("int_min")

    def __lt__(self, other: Bits | int) -> Value:
        return Value("lt", (self.value, _as_bits(other).value), "bool")

    def high_bits(self, shift: int) -> Bits:
        """A shift to the right that fills with zeros."""
        return (self >> shift) & (2 ** (32 - shift) - 1)

    def as_float(self) -> Value:
        """The fp32 number with these bits."""
        return Value("from_bits", (self.value,))


def _as_bits(x: Bits | int) -> Bits:
    return x if isinstance(x, Bits) else Bits("integer", detail=wrap_int32(x))


def bits_of(x: Value) -> Bits:
    """The bits of `x` as an fp32 number."""
    return Bits("to_bits", x)


def choose_bits(condition: Value, x: Bits | int, y: Bits | int) -> Bits:
    return Bits("where", condition, _as_bits(x), _as_bits(y))


def _seeded_index(factor: int = 1) -> Bits:
    """`factor` times the sum of the element's index and the tensor's seed."""
    return Bits("seeded_index", Bits("seed"), _as_bits(factor))


def noise(stream: int) -> Bits:
    """16 random bits that depend only on the tensor's seed, the element's index and `stream`."""
    word = _seeded_index()
    if stream >= 2:
        word += stream // 2 * 0x9E3779B9
    # MurmurHash3's finaliser. Each word serves two streams.
    word = (word ^ word.high_bits(16)) * 0x85EBCA6B
    word = (word ^ word.high_bits(13)) * 0xC2B2AE35
    word ^= word.high_bits(16)
    return word.high_bits(16) if stream % 2 else word & 0xFFFF


def dither(stream: int, count: int) -> Bits:
    """`count` random bits, with far less arithmetic than `noise`.

    Each element's are uniform, since the seed is new at every step. Within a step, neighbours' differ by a constant.
    """
    # Each stream takes another power of one odd number, so that two states do not round the same way together.
    return _seeded_index(pow(0x915F77F5, stream + 1, 2**32)).high_bits(32 - count)
