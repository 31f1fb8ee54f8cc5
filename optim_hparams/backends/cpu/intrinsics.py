"""Numba's part: compiling a kernel's source to LLVM IR, and the low-level names that such source may use."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import float32, float64, int16, int32, int64, types, uint8
from numba.core import cgutils
from numba.extending import intrinsic

from ...compiler.program import BLOCK
from ..codegen import define

# Python's error model would check every division, which stops vectorisation.
_OPTIONS = {"error_model": "numpy", "boundscheck": False, "debug": False}
_CACHE_LINE_BYTES = 64
_INTEGER_INSTRUCTIONS = ("add", "sub", "mul", "and_", "or_", "xor", "shl", "ashr")
_HALF, _FLOAT, _I16, _I32 = ir.HalfType(), ir.FloatType(), ir.IntType(16), ir.IntType(32)


def _unary(result: Any, argument: Any, build: Callable[[Any, Any], Any]) -> Any:
    """A function that compiles to the LLVM instructions that `build(builder, x)` emits."""

    def typed(_: Any, x: Any) -> Any:
        return result(argument), lambda context, builder, signature, args: build(builder, args[0])

    return intrinsic(typed)


def _integer(build: Callable[[Any, Any, Any], Any]) -> Any:
    """A 32-bit operation. Numba's own operators widen to 64 bits, which halves the vectors."""

    def typed(_: Any, x: Any, y: Any) -> Any:
        return int32(int32, int32), lambda context, builder, signature, args: build(builder, *args)

    return intrinsic(typed)


def _round_bfloat16(builder: Any, x: Any) -> Any:
    bits = builder.bitcast(x, _I32)
    odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
    rounded = builder.and_(builder.add(bits, builder.add(odd, _I32(0x7FFF))), _I32(-0x10000))
    return builder.select(builder.fcmp_unordered("uno", x, x), _FLOAT(math.nan), builder.bitcast(rounded, _FLOAT))


@intrinsic
def pointer(_: Any, address: Any, element: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(element.instance_type)(int64, element), build


def _mark_apart(instruction: Any, module: Any, operand: int) -> None:
    """Tell LLVM that different operands never overlap, which it would otherwise test before every loop."""
    kind = module.add_metadata([f"operand {operand}", module.add_metadata(["operands"]), ir.IntType(64)(0)])
    instruction.set_metadata("tbaa", module.add_metadata([kind, kind, ir.IntType(64)(0)]))


@intrinsic(prefer_literal=True)
def read(_: Any, tensor: Any, index: Any, operand: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(builder.gep(args[0], [args[1]], inbounds=True))
        _mark_apart(value, builder.module, operand.literal_value)
        return value

    return tensor.dtype(tensor, int64, operand), build


@intrinsic(prefer_literal=True)
def write(_: Any, tensor: Any, index: Any, operand: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        store = builder.store(args[3], builder.gep(args[0], [args[1]], inbounds=True))
        _mark_apart(store, builder.module, operand.literal_value)

    return types.void(tensor, int64, operand, tensor.dtype), build


@intrinsic
def select(_: Any, condition: Any, x: Any, y: Any) -> Any:
    return x(types.boolean, x, x), lambda context, builder, signature, args: builder.select(*args)


@intrinsic
def smaller(_: Any, x: Any, y: Any) -> Any:
    """Numba's own `min` leaves references to Python's C library."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.icmp_signed("<", *args), *args)

    return int64(int64, int64), build


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    """The instruction itself: `math.sqrt` leaves a reference to the C library."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.call(builder.module.declare_intrinsic("llvm.sqrt", [args[0].type]), args)

    return x(x), build


@intrinsic
def add_product(_: Any, total: Any, x: Any, y: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # Only reordering is allowed, which vectorises the sum. Full fastmath would lose NaN and inf.
        flags = ("reassoc", "contract")
        return builder.fadd(args[0], builder.fmul(args[1], args[2], flags=flags), flags=flags)

    return total(total, total, total), build


@intrinsic
def scratch(_: Any, element: Any) -> Any:
    """Room on the stack for a block of elements."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_value_type(element.instance_type), size=BLOCK)

    return types.CPointer(element.instance_type)(element), build


@intrinsic
def take_next(_: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counter = builder.inttoptr(args[0], ir.IntType(64).as_pointer())
        return builder.atomic_rmw("add", counter, ir.IntType(64)(1), "monotonic")

    return int64(int64), build


@intrinsic
def prefer_wide_vectors(_: Any) -> Any:
    """LLVM stops at 256 bits by default, which leaves the 16-bit kernels bound by arithmetic."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        # llvmlite's own `add` knows no attribute with a value. Inlined, the function would lose it.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')
        builder.function.attributes.add("noinline")

    return types.void(), build


@intrinsic(prefer_literal=True)
def prefetch(_: Any, tensor: Any, index: Any, length: Any) -> Any:
    """Start reading `length` bytes from an element on. It never faults, whatever the address."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        byte_pointer = context.get_value_type(types.voidptr)
        kind = ir.FunctionType(ir.VoidType(), [byte_pointer, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        first = builder.bitcast(builder.gep(args[0], [args[1]]), byte_pointer)
        for offset in range(0, length.literal_value, _CACHE_LINE_BYTES):
            builder.call(function, [builder.gep(first, [_I32(offset)]), _I32(0), _I32(3), _I32(1)])

    return types.void(tensor, int64, length), build


@intrinsic
def call(_: Any, function: Any, argument: Any) -> Any:
    """Call the C function `int32 f(void*)` at an address."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target = builder.inttoptr(args[0], ir.FunctionType(_I32, [args[1].type]).as_pointer())
        return builder.call(target, [args[1]])

    return int32(int64, argument), build


_SCOPE = {
    "__name__": __name__,
    "float32": float32,
    "float64": float64,
    "uint8": uint8,
    "int16": int16,
    "int32": int32,
    "int64": int64,
    "pointer": pointer,
    "read": read,
    "write": write,
    "call": call,
    "take_next": take_next,
    "prefer_wide_vectors": prefer_wide_vectors,
    "select": select,
    "min": smaller,
    "prefetch": prefetch,
    "scratch": scratch,
    **{f"int_{name}": _integer(getattr(ir.IRBuilder, name)) for name in _INTEGER_INSTRUCTIONS},
    "int_max": _integer(lambda b, x, y: b.select(b.icmp_signed(">", x, y), x, y)),
    "int_min": _integer(lambda b, x, y: b.select(b.icmp_signed("<", x, y), x, y)),
    "sqrt": sqrt,
    "add_product": add_product,
    "to_bits": _unary(int32, float32, lambda b, x: b.bitcast(x, _I32)),
    "from_bits": _unary(float32, int32, lambda b, x: b.bitcast(x, _FLOAT)),
    "round_bfloat16": _unary(float32, float32, _round_bfloat16),
    "to_bfloat16": _unary(int16, float32, lambda b, x: b.trunc(b.lshr(b.bitcast(x, _I32), _I32(16)), _I16)),
    "from_bfloat16": _unary(float32, int16, lambda b, x: b.bitcast(b.shl(b.zext(x, _I32), _I32(16)), _FLOAT)),
    "to_float16": _unary(int16, float32, lambda b, x: b.bitcast(b.fptrunc(x, _HALF), _I16)),
    "from_float16": _unary(float32, int16, lambda b, x: b.fpext(b.bitcast(x, _HALF), _FLOAT)),
}


def compile_to_ir(source: str) -> tuple[str, str]:
    """The name and optimised IR of the C function `void kernel(address)` that `source` defines."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    compiled = numba.cfunc(types.void(int64), **_OPTIONS)(define(source, "kernel", _SCOPE))
    return compiled.native_name, compiled.inspect_llvm()
