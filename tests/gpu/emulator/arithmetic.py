"""The instructions that stay within registers."""

from __future__ import annotations

import operator

import numpy as np

from .machine import Machine
from .ptx import BITS, TYPES, Array, Instruction, Unknown, handles, loose

COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def _fused(a: Array, b: Array, c: Array) -> Array:
    """The product is exact in fp64, and the sum is rounded to odd, so the next rounding is the true one."""
    product, c = a.astype("f8") * b, c.astype("f8")
    total = product + c
    part = total - product
    error = (product - (total - part)) + (c - part)
    return np.where(
        np.isfinite(total) & (error != 0) & (total.view("i8") & 1 == 0),
        np.nextafter(total, np.copysign(np.inf, error)),
        total,
    )


def _extreme(ins: Instruction, a: Array, b: Array) -> Array:
    is_first = (a < b) | ((a == b) & np.signbit(a))
    chosen = np.where(is_first == (ins.op == "min"), a, b)
    return np.where(np.isnan(a) | np.isnan(b), np.nan if "NaN" in ins.modifiers else np.fmax(a, b), chosen)


def _quotient(a: Array, b: Array) -> Array:
    return np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)


FLOAT_OPS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "neg": np.negative,
    "fma": _fused,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x.astype("f8")),
    "copysign": lambda a, b: np.copysign(b, a),
}
INTEGER_OPS = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "neg": np.negative,
    "div": _quotient,
    "rem": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}


@handles("bra ret", "uni")
@handles("fence", "proxy async shared::cta")
def _nothing(machine: Machine, ins: Instruction) -> None:
    pass


@handles("bar", "sync warp")
def _barrier(machine: Machine, ins: Instruction) -> None:
    if "warp" not in ins.modifiers:
        machine.stamps = machine.stamps + 256 * (1 if machine.mask is None else machine.mask)


@handles(
    "add sub mul mad div rem min max abs neg and or xor not fma sqrt rcp rsqrt copysign",
    "rn ftz approx full NaN lo hi wide",
)
def _arithmetic(machine: Machine, ins: Instruction) -> None:
    (kind,), (out, *sources) = ins.types, ins.args
    if "f" in kind:
        if {"approx", "full"} & {*ins.modifiers} or (ins.op in ("add", "sub", "mul") and "rn" not in ins.modifiers):
            loose[".".join([ins.op, *ins.modifiers, kind])] += 1
        values = [machine.floats(name, kind, ins) for name in sources]
        machine.put_floats(
            out, _extreme(ins, *values) if ins.op in ("min", "max") else FLOAT_OPS[ins.op](*values), kind, ins
        )
    elif ins.op in ("mul", "mad"):
        a, b = (machine.get(name, kind) for name in sources[:2])
        bits, (half,) = 8 * a.itemsize, ins.modifiers
        if half == "lo":
            result = a * b
        elif half == "hi":
            result = (a.astype(object if bits == 64 else f"{a.dtype.kind}8") * b >> bits).astype(a.dtype)
        else:
            kind = f"{kind[0]}{2 * bits}"
            result = a.astype(TYPES[kind]) * b
        machine.put(out, result + machine.get(sources[2], kind) if ins.op == "mad" else result)
    else:
        machine.put(out, INTEGER_OPS[ins.op](*(machine.get(name, kind) for name in sources)))


@handles("shl shr")
def _shift(machine: Machine, ins: Instruction) -> None:
    value = machine.get(ins.args[1], ins.types[0])
    amount = np.minimum(machine.get(ins.args[2], "u32"), 64).astype(value.dtype)  # NumPy too shifts everything out
    machine.put(ins.args[0], value << amount if ins.op == "shl" else value >> amount)


@handles("shf", "l r wrap clamp")
def _funnel_shift(machine: Machine, ins: Instruction) -> None:
    low, high, amount = (machine.get(name, "u32").astype("u8") for name in ins.args[1:])
    both, amount = high << 32 | low, amount & 31 if "wrap" in ins.modifiers else np.minimum(amount, 32)
    machine.put(ins.args[0], (both << amount >> 32 if "l" in ins.modifiers else both >> amount).astype("u4"))


@handles("bfe bfi")
def _bit_field(machine: Machine, ins: Instruction) -> None:
    value = machine.get(ins.args[1], ins.types[0])
    bits, (start, length) = (
        8 * value.itemsize,
        ((machine.get(name, "u32") & 0xFF).astype(value.dtype) for name in ins.args[-2:]),
    )
    length = np.minimum(length, bits - np.minimum(start, bits))
    if (length == 0).any():
        raise Unknown("an empty bit field")
    field = ((value.dtype.type(1) << length) - 1) << start
    extracted = value << (bits - start - length) >> (bits - length)
    machine.put(
        ins.args[0],
        extracted if ins.op == "bfe" else value << start & field | machine.get(ins.args[2], ins.types[0]) & ~field,
    )


@handles("prmt")
def _permute(machine: Machine, ins: Instruction) -> None:
    source, selector = (
        machine.gathered(ins.args[1:3], "b32").view("u1"),
        machine.get(ins.args[3], "b32")[:, None] >> np.arange(0, 16, 4),
    )
    picked = np.take_along_axis(source, selector & 7, 1)
    machine.scatter(ins.args[0], np.where(selector & 8, (picked >> 7) * 255, picked).view("u4"))


@handles("lop3")
def _three_way_logic(machine: Machine, ins: Instruction) -> None:
    (a, b, c), table = (machine.get(name, "b32") for name in ins.args[1:4]), int(ins.args[4], 0)
    machine.put(
        ins.args[0],
        sum(
            ((a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) for n in range(8) if table >> n & 1),
            a * 0,
        ),
    )


@handles("mov")
def _move(machine: Machine, ins: Instruction) -> None:
    (kind,), (out, source) = ins.types, ins.args
    if isinstance(source, list):
        machine.scatter(out, machine.gathered(source, f"b{int(kind[1:]) // len(source)}").view(TYPES[kind]))
    elif isinstance(out, list):
        machine.scatter(out, machine.gathered(source, kind).view(BITS[TYPES[kind].itemsize // len(out)]))
    else:
        machine.put(out, machine.get(source, kind))


@handles("selp")
def _select(machine: Machine, ins: Instruction) -> None:
    machine.put(
        ins.args[0],
        np.where(machine.get(ins.args[3], "pred"), *(machine.get(name, ins.types[0]) for name in ins.args[1:3])),
    )


@handles("setp", "eq ne lt le gt ge equ neu ltu leu gtu geu nan num ftz")
def _compare(machine: Machine, ins: Instruction) -> None:
    (kind,), how, (out, *sources) = ins.types, ins.modifiers[0], ins.args
    if "x2" in kind:
        raise Unknown("a packed comparison")
    if "f" not in kind:
        return machine.put(out, COMPARISONS[how](*(machine.get(name, kind) for name in sources)))
    a, b = (machine.floats(name, kind, ins) for name in sources)
    is_nan = (a != a) | (b != b)
    machine.put(
        out,
        is_nan == (how == "nan")
        if how in ("nan", "num")
        else np.where(is_nan, len(how) == 3, COMPARISONS[how[:2]](a, b)),
    )


@handles("cvt", "rn rzi rni rmi rpi ftz")
def _convert(machine: Machine, ins: Instruction) -> None:
    (to, kind), (out, *sources) = ins.types, ins.args
    values = [machine.floats(name, kind, ins) if "f" in kind else machine.get(name, kind) for name in sources]
    value = np.stack(values[::-1], 1).ravel() if "x2" in to else values[0]
    for modifier, function in ("rzi", np.trunc), ("rni", np.rint), ("rmi", np.floor), ("rpi", np.ceil):
        value = function(value) if modifier in ins.modifiers else value
    if "f" in to:
        machine.put_floats(out, value, to, ins)
    elif "f" in kind:
        limits, value = np.iinfo(TYPES[to]), value.astype("f8")
        inside = np.where(
            value >= limits.max, limits.max, np.where(value <= limits.min, limits.min, value.astype(limits.dtype))
        )
        machine.put(
            out,
            np.where(
                value != value, limits.dtype.type(1) << limits.bits - 1 if "64" in to + kind else 0, inside
            ).astype(limits.dtype),
        )
    else:
        machine.put(out, value.astype(TYPES[to]))


@handles("shfl", "sync bfly idx")
def _shuffle(machine: Machine, ins: Instruction) -> None:
    if ins.args[3:] != ["31", "-1"] and ins.args[3:] != ["0x1f", "0xffffffff"]:
        raise Unknown("a shuffle over part of a warp")
    other = machine.get(ins.args[2], "s32") & 31
    machine.put(
        ins.args[0],
        machine.get(ins.args[1], "b32")[
            machine.lanes ^ other if "bfly" in ins.modifiers else machine.lanes & -32 | other
        ],
    )


@handles("redux", "sync add min max and or xor")
def _reduce(machine: Machine, ins: Instruction) -> None:
    value = machine.get(ins.args[1], ins.types[0])
    if value.dtype.kind == "f" or (machine.get(ins.args[2], "s32")[machine.active()] != -1).any():
        raise Unknown("a reduction of floats, or over part of a warp")
    machine.put(ins.args[0], INTEGER_OPS[ins.modifiers[1]].reduce(value.reshape(-1, 32), 1, value.dtype).repeat(32))
