"""A pass as LLVM code. Any number of threads may enter it with one request; each takes chunks until none is left.

A run of elements goes in strips of several lanes, and its tail one by one. A masked tail would compile far more slowly
on processors that cannot mask 8 or 16 bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from llvmlite import ir

from ...compiler.columns import PROCEED
from ...compiler.program import BLOCK, Pass
from ...rules.value import Per
from ..addresses import ADDRESSES, COLUMNS, FIRST_CHUNK, MATRICES, NUMBERS, ROWS, SPAN, TILE_ROWS, UNITS, table_width
from .builder import F64, I8, I32, I64, IN_MEMORY, POINTER, Builder, Total, Value
from .request import TILE_COLUMNS, PassRequest

_MOST_LANES = 32

# The processor's own prefetcher stops at each page. Asking for lines ahead, a strip at a time, does not.
_AHEAD = 512  # elements
_AHEAD_AT_FULL_SPEED = 128  # a loop that is bound by memory loses from asking for more
_CACHE_LINE = 64  # bytes

_AT = PassRequest(*range(len(PassRequest._fields)))


class _Strip(NamedTuple):
    """The elements in hand, and the instructions that have been computed for them."""

    index: Value  # of the first
    lanes: int
    values: dict[int, Value]


def source(kernel_pass: Pass, register_lanes: int) -> str:
    """`register_lanes` is how many floats one of the processor's vector registers holds."""
    return _PassWriter(kernel_pass, register_lanes).write()


class _PassWriter:
    """Writes one pass as LLVM vector code."""

    def __init__(self, kernel_pass: Pass, register_lanes: int) -> None:
        # Rounding to few bits needs so many registers that a wide strip would spill. Sums keep one order everywhere.
        self._is_bound_by_memory = all(operand.dtype.itemsize >= 4 for operand in kernel_pass.operands)
        self._lanes = _MOST_LANES if self._is_bound_by_memory or kernel_pass.sums else register_lanes
        self._pass, self._b = kernel_pass, Builder(kernel_pass.real)
        self._chunks, self._width = self._b.word(self._b.request, _AT.chunks), table_width(kernel_pass)
        self._table, self._ledger, self._chunk_sums = (
            self._b.word(self._b.request, place, POINTER) for place in (_AT.table, _AT.ledger, _AT.chunk_sums)
        )
        # Set by the loops, for whatever is written inside them:
        self._entry = self._block = self._row = self._to_column = None
        self._tensors: list[Value] = []
        self._known: dict[int, Value] = {}  # instructions that are the same for the chunk, or the block

    def _instructions(self, op: str) -> list[int]:
        return [number for number, instruction in enumerate(self._pass.instructions) if instruction.op == op]

    def write(self) -> str:
        b = self._b
        finished = b.variable(I64(0))
        with self._in_callers_modes():
            with self._each_chunk() as (chunk, start, stop):
                self._tiles(start, stop) if self._pass.is_tiled else self._elements(chunk, start, stop)
                b.store(b.add(b.load(finished), I64(1)), finished)
            if self._pass.sums and not self._pass.is_tiled:
                self._add_up_chunks_if_last(b.load(finished))
        return b.finish()

    @contextmanager
    def _in_callers_modes(self) -> Iterator[None]:
        """`torch.set_flush_denormal` reaches only its own thread, so the others take its modes while they work."""
        b = self._b
        signature = ir.FunctionType(I32, [POINTER]).as_pointer()
        get_modes, set_modes = (b.word(b.request, place, signature) for place in (_AT.get_modes, _AT.set_modes))
        threads_modes = b.on_stack(I64, 16)
        b.call(get_modes, [threads_modes])
        b.call(set_modes, [b.word(b.request, _AT.modes, POINTER)])
        yield
        b.call(set_modes, [threads_modes])

    @contextmanager
    def _each_chunk(self) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over chunks. It yields the chunk's number, and its range of the tensor's elements or tiles."""
        b = self._b
        offset = b.variable(I64(0))  # of the tensor's entry in the table
        with b.loop() as go_on_if:
            chunk = b.atomic_rmw("add", b.address(b.request, _AT.next_chunk), I64(1), "monotonic")
            go_on_if(b.icmp_signed("<", chunk, self._chunks))
            with b.loop() as search_on_if:
                following = b.add(b.load(offset), I64(self._width))
                search_on_if(b.icmp_signed("<=", b.word(b.address(self._table, following), FIRST_CHUNK), chunk))
                b.store(following, offset)
            entry = self._entry = b.address(self._table, b.load(offset))
            self._tensors = [b.word(entry, column, POINTER) for column in range(ADDRESSES, self._width)]
            numbers = b.address(self._ledger, b.word(entry, NUMBERS))
            for number, (op, _, column, _) in enumerate(self._pass.instructions):
                if op == "number":
                    self._known[number] = b.converted(b.word(numbers, column, F64), b.real)
                elif op == "seed":
                    self._known[number] = b.trunc(b.fptosi(b.word(numbers, column, F64), I64), I32)
            start = b.mul(b.sub(chunk, b.word(entry, FIRST_CHUNK)), b.word(entry, SPAN))
            stop = b.intrinsic("smin", b.add(start, b.word(entry, SPAN)), b.word(entry, UNITS))
            if self._pass.stores:
                stop = b.select(b.fcmp_unordered("!=", b.word(numbers, PROCEED, F64), F64(0)), stop, start)
            yield chunk, start, stop

    def _add_up_chunks_if_last(self, finished: Value) -> None:
        """One thread adds each tensor's chunks in order, so that the number of threads changes no bit."""
        b = self._b
        before = b.atomic_rmw("add", b.address(b.request, _AT.finished_chunks), finished, "acq_rel")
        is_last = b.and_(
            b.icmp_signed("<", before, self._chunks), b.icmp_signed("==", b.add(before, finished), self._chunks)
        )
        with b.if_then(is_last), b.each(I64(0), b.word(b.request, _AT.tensors)) as tensor:
            entry = b.address(self._table, b.mul(tensor, I64(self._width)))
            for number, summed in enumerate(self._pass.sums):
                total = b.variable(F64(0))
                with b.each(b.word(entry, FIRST_CHUNK), b.word(entry, self._width + FIRST_CHUNK)) as chunk:
                    b.store(b.fadd(b.load(total), b.load(self._sum_of(number, chunk), typ=F64)), total)
                b.store(b.load(total), b.address(self._ledger, b.add(b.word(entry, NUMBERS), I64(summed.into))))

    def _sum_of(self, number: int, chunk: Value) -> Value:
        return self._b.address(self._chunk_sums, self._b.add(self._b.mul(I64(number), self._chunks), chunk))

    # Walking

    def _elements(self, chunk: Value, start: Value, stop: Value) -> None:
        b = self._b
        totals = [Total(b, "add", F64, self._lanes) for _ in self._pass.sums]

        def update(strip: _Strip) -> None:
            terms = [b.converted(self._value(summed.instruction, strip), F64) for summed in self._pass.sums]
            for total, summed, term in zip(totals, self._pass.sums, terms):
                total.add(b.fmul(term, term) if summed.squared else term, strip.lanes)
            self._store(strip, per_block=False)

        with self._each_block(start, stop) as (first, last):
            if self._pass.encodes_blocks:
                self._encode_block(first, last, update)
            else:
                self._row_by_row(first, last, update)
        for number, total in enumerate(totals):
            b.store(total.result(), self._sum_of(number, chunk))

    def _encode_block(self, first: Value, last: Value, update: Callable[[_Strip], None]) -> None:
        """A first loop finds the block's maxima. The second stores, so that slow roots overlap with the encoding."""
        b, instructions = self._b, self._pass.instructions
        maxima = {number: Total(b, "int_max", I32, self._lanes) for number in self._instructions("block_max")}
        held = {instructions[number].args[0]: b.on_stack(b.real, BLOCK) for number in self._instructions("hold")}

        def place(number: int, strip: _Strip) -> Value:
            return b.address(held[number], b.sub(strip.index, first), b.real)

        def measure(strip: _Strip) -> None:
            for number, maximum in maxima.items():
                maximum.add(self._value(instructions[number].args[0], strip), strip.lanes)
            for number in held:
                b.write(self._value(number, strip), place(number, strip), self._pass.real, strip.lanes)

        def encode(strip: _Strip) -> None:
            strip.values.update({number: b.read(place(number, strip), self._pass.real, strip.lanes) for number in held})
            update(strip)

        self._row_by_row(first, last, measure)
        self._known |= {number: maximum.result() for number, maximum in maxima.items()}
        self._row_by_row(first, last, encode)
        self._store(_Strip(first, 1, dict(self._known)), per_block=True)

    def _tiles(self, start: Value, stop: Value) -> None:
        """Each tile leaves its sums in a layer of its own. A matrix without rows or columns has a tile too."""
        b, sums = self._b, self._pass.sums
        matrices, rows, columns = (b.word(self._entry, column) for column in (MATRICES, ROWS, COLUMNS))
        layers = dict(zip(sums, self._tensors[len(self._pass.operands) :]))
        of_rows, of_columns = ([summed for summed in sums if summed.per == per] for per in (Per.ROW, Per.COLUMN))

        def cut(number: Value, length: Value, size: int) -> tuple[Value, Value, Value, Value]:
            """Along one axis: what is left of the tile's number, and its place, start and stop there."""
            pieces = b.intrinsic("smax", b.udiv(b.add(length, I64(size - 1)), I64(size)), I64(1))
            first = b.mul(place := b.urem(number, pieces), I64(size))
            return b.udiv(number, pieces), place, first, b.intrinsic("smin", b.add(first, I64(size)), length)

        with b.each(start, stop) as tile:
            tile, row_layer, left, right = cut(tile, columns, TILE_COLUMNS)
            matrix, column_layer, top, bottom = cut(tile, rows, TILE_ROWS)
            column_sums = b.mul(b.add(b.mul(column_layer, matrices), matrix), columns)
            for summed in of_columns:
                with b.each(b.add(column_sums, left), b.add(column_sums, right)) as column:
                    b.store(b.real(0), b.address(layers[summed], column, b.real))

            with b.each(*(b.add(b.mul(matrix, rows), end) for end in (top, bottom))) as row:
                self._row, self._to_column = row, b.mul(b.sub(matrix, row), columns)
                totals = {summed: Total(b, "add", b.real, self._lanes) for summed in of_rows}
                row_start = b.mul(row, columns)

                def add_up(strip: _Strip) -> None:
                    for summed, total in totals.items():
                        total.add(self._value(summed.instruction, strip), strip.lanes)
                    for summed in of_columns:
                        place = b.address(layers[summed], b.add(column_sums, b.sub(strip.index, row_start)), b.real)
                        terms = [b.read(place, self._pass.real, strip.lanes), self._value(summed.instruction, strip)]
                        b.write(b.compute("add", terms), place, self._pass.real, strip.lanes)

                with self._each_block(b.add(row_start, left), b.add(row_start, right)) as (first, last):
                    self._strips(first, last, add_up)
                for summed, total in totals.items():
                    place = b.add(b.mul(row_layer, b.mul(matrices, rows)), row)
                    b.store(total.result(), b.address(layers[summed], place, b.real))

    @contextmanager
    def _each_block(self, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        """The pieces that share a scale of 8-bit state. Without such state there is one piece."""
        if not self._pass.has_blocks:
            yield start, stop
            return
        with self._b.each_piece(start, stop, I64(BLOCK)) as (self._block, first, last):
            for number in self._instructions("load"):
                if self._pass.operands[operand := self._pass.instructions[number].detail].per_block:
                    self._known[number] = self._b.read(self._address(operand, first), torch.int16, 1)
                self._prefetch(operand, first, BLOCK)
            yield first, last

    def _row_by_row(self, start: Value, stop: Value, body: Callable[[_Strip], None]) -> None:
        """Within a row, operands per row stay the same, and those per column are read in order."""
        if not self._pass.reads_rows_or_columns:
            return self._strips(start, stop, body)
        b = self._b
        rows, columns = b.word(self._entry, ROWS), b.word(self._entry, COLUMNS)
        with b.each_piece(start, stop, columns) as (row, first, last):
            self._row, self._to_column = row, b.mul(b.sub(b.udiv(row, rows), row), columns)
            self._strips(first, last, body)

    def _strips(self, start: Value, stop: Value, body: Callable[[_Strip], None]) -> None:
        b = self._b
        tail = b.sub(stop, b.urem(b.sub(stop, start), I64(self._lanes)))
        for first, last, lanes in (start, tail, self._lanes), (tail, stop, 1):
            with b.each(first, last, lanes) as index:
                body(_Strip(index, lanes, dict(self._known)))

    # One strip

    def _address(self, number: int, index: Value) -> Value:
        operand = self._pass.operands[number]
        if operand.per_block:
            index = self._block
        elif operand.per != Per.ELEMENT:
            index = self._row if operand.per == Per.ROW else self._b.add(index, self._to_column)
        return self._b.address(self._tensors[number], index, IN_MEMORY[operand.dtype])

    def _value(self, number: int, strip: _Strip) -> Value:
        """An instruction's result. Its code is written on first use, so each loop has only what it needs."""
        if number not in strip.values:
            b, (op, arg_numbers, detail, _) = self._b, self._pass.instructions[number]
            args = [self._value(arg, strip) for arg in arg_numbers]
            if op == "load":
                strip.values[number] = self._load(detail, strip)
            elif op == "seeded_index":
                offsets = ir.VectorType(I32, self._lanes)(list(range(self._lanes))) if strip.lanes > 1 else I32(0)
                index = b.compute("int_add", [b.add(b.trunc(strip.index, I32), args[0]), offsets])
                strip.values[number] = b.compute("int_mul", [index, args[1]])
            else:
                strip.values[number] = b.compute(op, args, detail)
        return strip.values[number]

    def _load(self, number: int, strip: _Strip) -> Value:
        b, operand, address = self._b, self._pass.operands[number], self._address(number, strip.index)
        if strip.lanes > 1 and not self._pass.has_blocks:
            self._prefetch(number, strip.index, strip.lanes)
        return b.read(address, operand.dtype, 1 if operand.per == Per.ROW else strip.lanes)

    def _prefetch(self, number: int, index: Value, count: int) -> None:
        """Ask for the elements that lie some way ahead of these. It never faults."""
        b, operand = self._b, self._pass.operands[number]
        if operand.per == Per.ELEMENT and not operand.per_block:
            is_at_full_speed = self._pass.stores and self._is_bound_by_memory
            ahead = (_AHEAD_AT_FULL_SPEED if is_at_full_speed else _AHEAD) * operand.dtype.itemsize
            for offset in range(ahead, ahead + count * operand.dtype.itemsize, _CACHE_LINE):
                line = b.address(self._address(number, index), offset, I8)
                b.call_named("llvm.prefetch.p0", [line, I32(0), I32(3), I32(1)], ir.VoidType())

    def _store(self, strip: _Strip, per_block: bool) -> None:
        """Every value comes first, since it may read what another store replaces."""
        operands = self._pass.operands
        stores = [
            (number, value) for number, value in self._pass.stores.items() if operands[number].per_block == per_block
        ]
        for number, value in [(number, self._value(value, strip)) for number, value in stores]:
            self._b.write(value, self._address(number, strip.index), operands[number].dtype, strip.lanes)
