"""The source of the CPU kernels. The names that they use are defined in `intrinsics`."""

from __future__ import annotations

import functools
import itertools
import re
from typing import NamedTuple

import torch

from ...compiler.columns import PROCEED
from ...compiler.program import BLOCK, Operand, Pass
from ...rules.value import Per
from ..addresses import ADDRESSES, COLUMNS, FIRST_CHUNK, MATRICES, NUMBERS, ROWS, SPAN, TILE_ROWS, UNITS, table_width
from ..codegen import OPERATORS, indent, spell

TILE_COLUMNS = 4096

# The processor's own prefetcher stops at each page. Asking for lines ahead, a strip at a time, does not.
_WRITING_STRIP, _READING_STRIP = BLOCK, 256  # elements
_AHEAD = 512  # elements
_AHEAD_AT_FULL_SPEED = 128  # a loop that is bound by memory loses from asking for more


class Request(NamedTuple):
    """The words that a kernel's threads share. All but the first two are addresses."""

    next_chunk: int
    chunks: int
    table: int
    numbers: int
    sums: int
    get_modes: int
    set_modes: int
    modes: int


_SPELLINGS = {
    **OPERATORS,
    "load": "",  # it depends on the operand
    "number": "{real}(numbers[{detail}])",
    "literal": "{real}({detail!r})",
    "abs": "abs({0})",
    "sqrt": "sqrt({0})",
    "sign": "{real}({0} > 0) - {real}({0} < 0)",
    "maximum": "select(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "select(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "where": "select({0}, {1}, {2})",
    "round_bfloat16": "round_bfloat16({0})",
    "round_float16": "from_float16(to_float16({0}))",
    "to_bits": "to_bits(float32({0}))",
    "from_bits": "{real}(from_bits({0}))",
    "integer": "int32({detail})",
    "seeded_index": "int_mul(int_add(index, {0}), {1})",
    "seed": "int32(int64(numbers[{detail}]))",
    "block_max": "int32(0)",  # the loop over the block then raises it
    **{op: f"{op}({{0}}, {{1}})" for op in ("int_add", "int_sub", "int_mul", "int_max", "int_min")},
    "and": "int_and_({0}, {1})",
    "or": "int_or_({0}, {1})",
    "xor": "int_xor({0}, {1})",
    "shift_left": "int_shl({0}, {1})",
    "shift_right": "int_ashr({0}, {1})",
}

# Numba has no 16-bit floats on the CPU, so they are held as integers: (type in memory, load, store).
_HELD_AS = {
    torch.float64: ("float64", "{real}({0})", "{0}"),
    torch.float32: ("float32", "{real}({0})", "{0}"),
    torch.bfloat16: ("int16", "{real}(from_bfloat16({0}))", "to_bfloat16(float32({0}))"),
    torch.float16: ("int16", "{real}(from_float16({0}))", "to_float16({0})"),
    torch.int16: ("int16", "int32({0})", "int16({0})"),
    torch.uint8: ("uint8", "int32({0})", "uint8({0})"),
}

_AT = Request(*range(len(Request._fields)))

# Any number of threads may enter it with the same request; each takes the next chunk until none is left.
_KERNEL = f"""
def kernel(address):
    prefer_wide_vectors()
    request = pointer(address, int64)
    own_modes = scratch(int64)
    call(request[{_AT.get_modes}], own_modes)
    call(request[{_AT.set_modes}], pointer(request[{_AT.modes}], int64))
    chunks, sums = request[{_AT.chunks}], pointer(request[{_AT.sums}], float64)
    tensor = 0
    chunk = take_next(address + {8 * _AT.next_chunk})
    while chunk < chunks:
        while pointer(request[{_AT.table}], int64)[(tensor + 1) * {{width}} + {FIRST_CHUNK}] <= chunk:
            tensor += 1
        entry = pointer(request[{_AT.table}] + 8 * tensor * {{width}}, int64)
        numbers = pointer(request[{_AT.numbers}] + 8 * entry[{NUMBERS}], float64)
        matrices, rows, columns = entry[{MATRICES}], entry[{ROWS}], entry[{COLUMNS}]
        start = (chunk - entry[{FIRST_CHUNK}]) * entry[{SPAN}]
        stop = min(start + entry[{SPAN}], entry[{UNITS}])
        {{work}}
        chunk = take_next(address + {8 * _AT.next_chunk})
    call(request[{_AT.set_modes}], own_modes)
"""

# Within one row, operands per row stay the same and those per column are read in order, so the loop vectorises.
_ROW_BY_ROW = """first, end = strip, strip + {length}
while first < end:
    row = first // columns
    to_column = row // rows * columns - row * columns
    last = min(end, (row + 1) * columns)
    for i in range(first, last):
        index = int32(i)
        {body}
    first = last"""

# A matrix without rows or columns has a tile too, which gives its sums of 0.
_TILES = f"""down = (rows - 1 + (rows == 0)) // {TILE_ROWS} + 1
across = (columns - 1 + (columns == 0)) // {TILE_COLUMNS} + 1
for tile in range(start, stop):
    matrix, tile_row, tile_column = tile // (down * across), tile // across % down, tile % across
    left, right = tile_column * {TILE_COLUMNS}, min(columns, (tile_column + 1) * {TILE_COLUMNS})
    column_layer, row_layer = tile_row * matrices * columns, tile_column * matrices * rows
    for i in range(column_layer + matrix * columns + left, column_layer + matrix * columns + right):
        {{clear}}
    top = matrix * rows + tile_row * {TILE_ROWS}
    for row in range(top, min(top + {TILE_ROWS}, (matrix + 1) * rows)):
        to_column = (matrix - row) * columns
        {{before}}
        for i in range(row * columns + left, row * columns + right):
            {{body}}
        {{after}}"""

_CHUNK, _STRIP, _ELEMENT = range(3)  # how often an instruction's value changes
_VALUE_NAME = re.compile(r"\bv\d+\b")  # a value's name in the source


@functools.cache
def source(walk: Pass) -> str:
    code = _Code(walk)
    work = [
        *(f"tensor{n} = pointer(entry[{ADDRESSES + n}], {_HELD_AS[o.dtype][0]})" for n, o in enumerate(walk.operands)),
        *([f"stop = select(numbers[{PROCEED}] != 0, stop, start)"] if walk.stores else []),
        *code.lines(_CHUNK),
        *(_tiled(walk, code) if walk.is_tiled else _flat(walk, code)),
    ]
    return _KERNEL.format(width=table_width(walk), work=indent(work, 2))


def _place(number: int, operand: Operand) -> str:
    """The arguments of `read` and `write` for the current element."""
    index = {Per.ROW: "row", Per.COLUMN: "i + to_column"}.get(operand.per, "i")
    return f"tensor{number}, {f'i >> {BLOCK.bit_length() - 1}' if operand.per_block else index}, {number}"


class _Code:
    """A pass's instructions, sorted by the loop that each belongs in.

    Encoding a block needs its maxima first. What depends on them is "late", and runs in a second loop over the block.
    So do all stores, where the slow root and division of an update overlap with the encoding.
    """

    def __init__(self, walk: Pass) -> None:
        self.real = _HELD_AS[walk.real][0]
        self._walk, self._spelt = walk, spell(walk.instructions, _SPELLINGS, real=self.real)
        self._loops = itertools.count()
        self._pace: list[int] = []
        self._is_late: list[bool] = []
        for number, (op, args, detail, _) in enumerate(walk.instructions):
            pace = _ELEMENT if op == "seeded_index" else max((self._pace[arg] for arg in args), default=_CHUNK)
            if op == "load":
                operand = walk.operands[detail]
                loaded = _HELD_AS[operand.dtype][1].format(f"read({_place(detail, operand)})", real=self.real)
                self._spelt[number] = f"v{number} = {loaded}"
                pace = _STRIP if operand.per_block and walk.stores else _ELEMENT  # a writing strip is one block
            self._pace.append(_STRIP if op == "block_max" else pace)
            self._is_late.append(op == "block_max" or any(self._is_late[arg] for arg in args))
        self.maxima = {n: own.args[0] for n, own in enumerate(walk.instructions) if own.op == "block_max"}
        self.held = sorted({own.args[0] for own in walk.instructions if own.op == "hold"})

    def lines(self, pace: int, late: bool = False) -> list[str]:
        """The instructions and the stores that belong outside the loops over elements."""
        numbers = (n for n, own in enumerate(self._pace) if own == pace and self._is_late[n] == late)
        return [self._spelt[n] for n in numbers if n not in self.maxima] + self._stores(pace, late)

    def body(self, more: list[str], late: bool = False) -> list[str]:
        """What a loop over elements needs for its stores and for `more`. The late one starts from the held values."""
        effects, lines = self._stores(_ELEMENT, late) + more, []
        needed = set(_VALUE_NAME.findall("\n".join(effects)))
        for n in reversed(range(len(self._pace))):
            if f"v{n}" in needed and self._pace[n] == _ELEMENT:
                lines.append(f"v{n} = held{n}[i - strip]" if late and n in self.held else self._spelt[n])
                needed.update(_VALUE_NAME.findall(lines[-1]))
        # Each loop has names of its own, since Numba is slow to compile a variable that is assigned in two places.
        loop = next(self._loops)
        renamed = {name: f"{name}_{loop}" for name in (line.split()[0] for line in lines)}
        return [_VALUE_NAME.sub(lambda name: renamed.get(name[0], name[0]), line) for line in lines[::-1] + effects]

    def _stores(self, pace: int, late: bool) -> list[str]:
        if late != bool(self.maxima):  # all stores are in the last loop
            return []
        lines = []
        for number, value in self._walk.stores.items():
            operand = self._walk.operands[number]
            if pace == (_STRIP if operand.per_block else _ELEMENT):
                lines.append(f"write({_place(number, operand)}, {_HELD_AS[operand.dtype][2].format(f'v{value}')})")
        return lines


def _loop(header: str, body: list[str]) -> list[str]:
    return [header, *(f"    {line}" for line in body)]


def _flat(walk: Pass, code: _Code) -> list[str]:
    strip = _WRITING_STRIP if walk.stores else _READING_STRIP
    is_wide = walk.stores and all(operand.dtype.itemsize >= 4 for operand in walk.operands)
    ahead = _AHEAD_AT_FULL_SPEED if is_wide else _AHEAD
    prefetches = [
        f"prefetch(tensor{n}, strip + {ahead}, {strip * operand.dtype.itemsize})"
        for n, operand in enumerate(walk.operands)
        if operand.per == Per.ELEMENT and not operand.per_block
    ]
    body = [f"v{n} = int_max(v{n}, v{arg})" for n, arg in code.maxima.items()]
    body += [f"held{n}[i - strip] = v{n}" for n in code.held]
    for n, (value, _, squared, _) in enumerate(walk.sums):
        body.append(f"total{n} = add_product(total{n}, float64(v{value}), {f'float64(v{value})' if squared else 1.0})")

    def each_element(length: str, lines: list[str]) -> list[str]:
        if walk.reads_rows_or_columns:
            return _ROW_BY_ROW.format(length=length, body=indent(lines, 2)).splitlines()
        # As a sum of two 32-bit numbers, the index vectorises well.
        place = ["i = strip + offset", "index = int_add(first_index, int32(offset))"]
        return _loop(f"for offset in range({length}):", place + lines)

    def one_strip(length: str) -> list[str]:
        lines = [
            "i, first_index = strip, int32(strip)",
            *code.lines(_STRIP),
            *(f"v{n} = int32(0)" for n in code.maxima),
        ]
        lines += each_element(length, code.body(body))
        if code.maxima:
            lines += ["i = strip", *code.lines(_STRIP, late=True), *each_element(length, code.body([], late=True))]
        return lines

    # Whole strips have a loop of their own, since a known length saves most of a short loop's overhead.
    return [
        *(f"held{n} = scratch({code.real})" for n in code.held),
        *(f"total{n} = 0.0" for n in range(len(walk.sums))),
        "strip = start",
        *_loop(f"while strip + {strip} <= stop:", [*prefetches, *one_strip(str(strip)), f"strip += {strip}"]),
        *_loop("if strip < stop:", one_strip("stop - strip")),
        *(f"sums[{n} * chunks + chunk] = total{n}" for n in range(len(walk.sums))),
    ]


def _tiled(walk: Pass, code: _Code) -> list[str]:
    pointers, clear, before, body, after = [], ["pass"], ["pass"], [], ["pass"]
    for n, (value, per, *_) in enumerate(walk.sums):
        pointers.append(f"partial{n} = pointer(entry[{ADDRESSES + len(walk.operands) + n}], {code.real})")
        if per == Per.ROW:
            before.append(f"total{n} = {code.real}(0)")
            body.append(f"total{n} = add_product(total{n}, v{value}, {code.real}(1))")
            after.append(f"partial{n}[row_layer + row] = total{n}")
        else:
            clear.append(f"partial{n}[i] = 0")
            place = f"partial{n}, column_layer + i + to_column, {len(walk.operands) + n}"
            body.append(f"write({place}, read({place}) + v{value})")
    body = code.body(body)
    parts = {"clear": indent(clear, 2), "before": indent(before, 2), "body": indent(body, 3), "after": indent(after, 2)}
    return pointers + _TILES.format(**parts).splitlines()
