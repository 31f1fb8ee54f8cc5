"""Writing a kernel as LLVM code: loops, memory, and the arithmetic of each instruction.

A value is a scalar or a vector. Arithmetic on scalars stays scalar, so the same code serves a whole strip of elements,
a single one, and a row of the ledger.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from llvmlite import ir

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F16, F32, F64, POINTER = ir.HalfType(), ir.FloatType(), ir.DoubleType(), ir.PointerType()
IN_MEMORY = {
    torch.float64: F64, torch.float32: F32, torch.float16: F16, torch.bfloat16: I16, torch.int16: I16, torch.uint8: I8,
}  # fmt: skip

_METHODS = {
    "add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg", "where": "select",
    "int_add": "add", "int_sub": "sub", "int_mul": "mul", "and": "and_", "or": "or_", "xor": "xor",
    "shift_left": "shl", "shift_right": "ashr",
}  # fmt: skip
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "int_max": "smax", "int_min": "smin"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_FLOATS = [F16, F32, F64]

Value = Any  # llvmlite has no type annotations


def element_type(x: Value) -> Any:
    return getattr(x.type, "element", x.type)


def shaped_like(x: Value, element: Any) -> Any:
    return ir.VectorType(element, x.type.count) if isinstance(x.type, ir.VectorType) else element


class Builder(ir.IRBuilder):
    """Writes the function `void kernel(int64* request)`, whose arithmetic has the dtype `real`."""

    def __init__(self, real: torch.dtype) -> None:
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [POINTER]), "kernel")
        # Or LLVM would stop at 256 bits, and call the C library. llvmlite's own `add` knows neither attribute.
        set.update(function.attributes, ['"min-legal-vector-width"="512"', '"no-builtins"'])
        super().__init__(function.append_basic_block())
        self.request, self.real = function.args[0], IN_MEMORY[real]

    def finish(self) -> str:
        self.ret_void()
        return str(self.module)

    # Memory

    def address(self, base: Value, index: Value | int, element: Any = I64) -> Value:
        return self.gep(base, [I64(index) if isinstance(index, int) else index], source_etype=element)

    def word(self, base: Value, index: Value | int, kind: Any = I64) -> Value:
        """Load one item of an array of 8-byte integers, floats or pointers."""
        return self.load(self.address(base, index), typ=kind)

    def variable(self, start: Value) -> Value:
        """LLVM keeps it in registers."""
        with self.goto_entry_block():
            place = self.alloca(start.type)
        self.store(start, place)
        return place

    def on_stack(self, element: Any, count: int) -> Value:
        with self.goto_entry_block():
            place = self.alloca(element, count)
        place.type = POINTER  # so that it takes vectors too
        return place

    def read(self, address: Value, dtype: torch.dtype, lanes: int) -> Value:
        """Elements of a tensor, as numbers to compute with."""
        element = IN_MEMORY[dtype]
        x = self.load(address, typ=ir.VectorType(element, lanes) if lanes > 1 else element, align=1)
        if dtype.is_floating_point:
            if dtype == torch.bfloat16:
                x = self._from_bits(self.compute("shift_left", [self.zext(x, shaped_like(x, I32)), I32(16)]))
            return self.converted(x, self.real)
        return (self.sext if dtype.is_signed else self.zext)(x, shaped_like(x, I32))

    def write(self, x: Value, address: Value, dtype: torch.dtype, lanes: int) -> None:
        """A value for bf16 has been rounded already."""
        element, x = IN_MEMORY[dtype], self.spread(x, lanes)
        if dtype == torch.bfloat16:
            x = self.compute("shift_right", [self._to_bits(x), I32(16)])
        x = self.converted(x, element) if element in _FLOATS else self.trunc(x, shaped_like(x, element))
        self.store(x, address, align=1)

    # Control

    @contextmanager
    def loop(self) -> Iterator[Any]:
        """A block that repeats. It yields a function that leaves the loop unless its argument is true."""
        top, after = self.append_basic_block(), self.append_basic_block()

        def go_on_if(condition: Value) -> None:
            self.cbranch(condition, inside := self.append_basic_block(), after)
            self.position_at_end(inside)

        self.branch(top)
        self.position_at_end(top)
        yield go_on_if
        self.branch(top)
        self.position_at_end(after)

    @contextmanager
    def each(self, start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
        counter = self.variable(start)
        with self.loop() as go_on_if:
            go_on_if(self.icmp_signed("<", index := self.load(counter), stop))
            yield index
            self.store(self.add(index, I64(step)), counter)

    @contextmanager
    def each_piece(self, start: Value, stop: Value, size: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Cut a range at the multiples of `size`. It gives each piece's number, start and stop."""
        place = self.variable(start)
        with self.loop() as go_on_if:
            go_on_if(self.icmp_signed("<", first := self.load(place), stop))
            number = self.udiv(first, size)
            last = self.intrinsic("smin", stop, self.mul(self.add(number, I64(1)), size))
            yield number, first, last
            self.store(last, place)

    # Arithmetic

    def intrinsic(self, name: str, *args: Value, result: Any = None, **options: Any) -> Value:
        """Call an LLVM intrinsic for the type of the last argument, which by default is the result's type too."""
        kind = args[-1].type
        suffix = f"v{kind.count}{kind.element.intrinsic_name}" if hasattr(kind, "count") else kind.intrinsic_name
        return self.call_named(f"llvm.{name}.{suffix}", args, result or kind, **options)

    def call_named(self, name: str, args: Sequence[Value], result: Any, **options: Any) -> Value:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self.call(self.module.globals.get(name) or ir.Function(self.module, signature, name), args, **options)

    def spread(self, x: Value, lanes: int) -> Value:
        if lanes == 1 or isinstance(x.type, ir.VectorType):
            return x
        first = self.insert_element(ir.VectorType(x.type, lanes)(ir.Undefined), x, I32(0))
        return self.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))

    def converted(self, x: Value, element: Any) -> Value:
        have, want = _FLOATS.index(element_type(x)), _FLOATS.index(element)
        return x if have == want else (self.fpext if have < want else self.fptrunc)(x, shaped_like(x, element))

    def _to_bits(self, x: Value) -> Value:
        return self.bitcast(self.converted(x, F32), shaped_like(x, I32))

    def _from_bits(self, x: Value) -> Value:
        return self.bitcast(x, shaped_like(x, F32))

    def compute(self, op: str, args: Sequence[Value], detail: Any = None) -> Value:
        """Emit an instruction that reads no memory. Nothing is fused or reordered, so all back ends round alike."""
        lanes = max((getattr(arg.type, "count", 1) for arg in args), default=1)
        args = [self.spread(arg, lanes) for arg in args]
        if op in _METHODS:
            return getattr(self, _METHODS[op])(*args)
        if op in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[op], *args)
        if op in _COMPARISONS:
            for_floats = self.fcmp_unordered if op == "ne" else self.fcmp_ordered
            return (self.icmp_signed if element_type(args[0]) == I32 else for_floats)(_COMPARISONS[op], *args)
        return self._composed(op, args, detail)

    def _composed(self, op: str, args: Sequence[Value], detail: Any) -> Value:
        def of(op: str, *operands: Value) -> Value:
            return self.compute(op, operands)

        x, zero = args[0] if args else None, self.real(0)
        match op:
            case "literal":
                return self.real(detail)
            case "integer":
                return I32(detail)
            case "spread" | "hold":
                return x
            case "truth":
                return of("ne", x, zero)
            case "sign":
                return of("where", of("gt", x, zero), self.real(1), of("where", of("lt", x, zero), self.real(-1), zero))
            case "maximum" | "minimum":
                return of("where", of("or", of("gt" if op == "maximum" else "lt", *args), of("ne", x, x)), *args)
            case "to_bits":
                return self._to_bits(x)
            case "from_bits":
                return self.converted(self._from_bits(x), self.real)
            case "round_float16":
                return self.converted(self.converted(x, F16), self.real)
            case "round_bfloat16":
                bits = self._to_bits(x)
                half = of("int_add", of("and", of("shift_right", bits, I32(16)), I32(1)), I32(0x7FFF))  # ties to even
                rounded = of("from_bits", of("and", of("int_add", bits, half), I32(-0x10000)))
                return of("where", of("ne", x, x), self.real(math.nan), rounded)
        raise NotImplementedError(f"the CPU kernel has no instruction {op!r}")


class Total:
    """A running sum or maximum of values, which may be vectors of `lanes` or scalars. The order is fixed."""

    def __init__(self, builder: Builder, op: str, element: Any, lanes: int) -> None:
        self._builder, self._op, self._element = builder, op, element
        self._places = {1: builder.variable(element(0)), lanes: builder.variable(builder.spread(element(0), lanes))}

    def add(self, x: Value, lanes: int) -> None:
        place = self._places[lanes]
        self._builder.store(self._builder.compute(self._op, [self._builder.load(place), x]), place)

    def result(self) -> Value:
        b = self._builder
        scalar, vector = map(b.load, self._places.values())
        if self._op == "add":
            return b.intrinsic("vector.reduce.fadd", scalar, vector, result=self._element, fastmath=("reassoc",))
        return b.intrinsic("smax", scalar, b.intrinsic("vector.reduce.smax", vector, result=self._element))
