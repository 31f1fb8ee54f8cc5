"""The source of the Triton kernels. The helpers that they call are in `kernels`."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from ...compiler.columns import PROCEED
from ...compiler.program import BLOCK, Operand, Pass
from ...rules.value import Per
from ..addresses import ADDRESSES, COLUMNS, FIRST_CHUNK, MATRICES, NUMBERS, ROWS, SPAN, TILE_ROWS, UNITS, table_width
from .launching import IS_AMD
from .spelling import OPERATORS, indent, spell

# Eight elements a thread make a 128-bit access even in 16-bit types. Never autotune: that reruns the update.
STRIP = 1024
NORM_STRIPS = 4  # a pass that reads one tensor takes this many at once, to keep enough loads in flight
_MASKED_STRIP = 256  # each masked element holds its own addresses, and a whole strip of those would spill
TILE_COLUMNS, _ROWS_AT_ONCE = 256, 4

# Squares are summed in fp32 at two scales, since fp64 is slow on consumer cards. The first covers sizes from 1e-31
# to 1e6, and the second takes over where the first has overflowed.
_SQUARE_SCALES = (2.0**40, 2.0**-70)

# `real` is the type of the arithmetic, `shape` that of the elements in hand, and `mask` says which of them exist.
SPELLINGS = {
    **OPERATORS,
    "load": "element{detail}",
    "number": "tl.load(numbers + {detail}).to({real})",
    "literal": 'tl.full((), float("{detail!r}"), {real})',
    "spread": "tl.broadcast_to({0}, {shape})",
    "abs": "tl.abs({0})",
    "sqrt": "tl.sqrt({0})",
    "sign": "({0} > 0).to({real}) - ({0} < 0).to({real})",
    "maximum": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "where": "tl.where({0}, {1}, {2})",
    "round_bfloat16": "round_bfloat16({0}.to(tl.float32))",
    "round_float16": "{0}.to(tl.float16).to(tl.float32)",
    "to_bits": "{0}.to(tl.float32).to(tl.int32, bitcast=True)",
    "from_bits": "{0}.to(tl.float32, bitcast=True).to({real})",
    "integer": "tl.full((), {detail}, tl.int32)",
    "seed": "tl.load(numbers + {detail}).to(tl.int64).to(tl.int32)",
    "seeded_index": "wrapped_sum(((first + {0}) * {1}).to(tl.int32), (offsets.to(tl.int64) * {1}).to(tl.int32))",
    "block_max": "tl.max({0}, 1, keep_dims=True)",
    "block_max_unsigned": "tl.max({0}.to(tl.uint32), 1, keep_dims=True).to(tl.int32)",
    "minimum_of_numbers": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.NONE)",
    "int_add": "wrapped_sum({0}, {1})",
    "int_sub": "{0} - {1}",
    "signed_byte": "{0}.to(tl.int8).to(tl.int32)",
    "int_mul": "({0}.to(tl.int64) * {1}).to(tl.int32)",  # it must wrap, and Triton 3.2 has no tl.mul
    "int_max": "tl.maximum({0}, {1})",
    "int_min": "tl.minimum({0}, {1})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shift_left": "{0} << {1}",
    "shift_right": "{0} >> {1}",
}
# In fp32 the plain forms are approximations; in fp64 they are exact, and these do not exist.
_EXACT_FP32 = {"sqrt": "tl.sqrt_rn({0})", "div": "tl.div_rn({0}, {1})"}
_WITH_MASK = {
    "block_max": "tl.max(masked(mask, {0}), 1, keep_dims=True)",
    "block_max_unsigned": "tl.max(masked(mask, {0}).to(tl.uint32), 1, keep_dims=True).to(tl.int32)",
}
_ONCE_A_CHUNK = ("number", "seed", "integer", "literal")

# bf16 is held as integers, because the interpreter converts it wrongly: (type in memory, load, store).
_HELD_AS = {
    torch.float64: ("tl.float64", "{0}.to({real})", "{0}.to(tl.float64)"),
    torch.float32: ("tl.float32", "{0}.to({real})", "{0}.to(tl.float32)"),
    torch.bfloat16: ("tl.int16", "from_bfloat16({0}).to({real})", "to_bfloat16({0})"),
    torch.float16: ("tl.float16", "{0}.to({real})", "{0}.to(tl.float16)"),
    torch.int16: ("tl.int16", "{0}.to(tl.int32)", "{0}.to(tl.int16)"),
    torch.uint8: ("tl.uint8", "{0}.to(tl.int32)", "{0}.to(tl.uint8)"),
}

_KERNEL = f"""
def kernel(table, tensors, ledger, per_chunk):
    chunk = tl.program_id(0)
    entry = table + tensor_of(table, {{width}}, tensors, chunk) * {{width}}
    numbers = ledger + tl.load(entry + {NUMBERS})
    matrices, rows, columns = tl.load(entry + {MATRICES}), tl.load(entry + {ROWS}), tl.load(entry + {COLUMNS})
    start = (chunk - tl.load(entry + {FIRST_CHUNK})) * tl.load(entry + {SPAN})
    stop = tl.minimum(start + tl.load(entry + {SPAN}), tl.load(entry + {UNITS}))
    {{work}}
"""

# Only the strip's start is divided in 64 bits, which is slow.
_ROW_AND_COLUMN = """past = (start % columns).to(tl.int32) + offsets
row = start // columns + past // columns.to(tl.int32)
later = ((start // columns % rows).to(tl.int32) + past // columns.to(tl.int32)) // rows.to(tl.int32)
column = (start // columns // rows + later) * columns + past % columns.to(tl.int32)"""

# A matrix without rows or columns has a tile too, which gives its sums of 0.
_TILES = f"""down, across = tl.maximum(tl.cdiv(rows, {TILE_ROWS}), 1), tl.maximum(tl.cdiv(columns, {TILE_COLUMNS}), 1)
while start < stop:
    matrix, tile_row, tile_column = start // (down * across), start // across % down, start % across
    within_row = tile_column * {TILE_COLUMNS} + tl.arange(0, {TILE_COLUMNS})
    column = (matrix * columns + within_row)[None, :]
    top = matrix * rows + tile_row * {TILE_ROWS}
    bottom = tl.minimum(top + {TILE_ROWS}, (matrix + 1) * rows)
    {{before}}
    while top < bottom:
        strip_rows = top + tl.arange(0, {_ROWS_AT_ONCE})
        row = strip_rows[:, None]
        index = row * columns + within_row[None, :]
        mask = (row < bottom) & (within_row[None, :] < columns)
        {{body}}
        top += {_ROWS_AT_ONCE}
    {{after}}
    start += 1"""


class _Strip(NamedTuple):
    """The elements that one round of a loop takes."""

    shape: tuple[int, ...]
    is_whole: bool  # if not, only those in `mask` exist
    places: tuple[str, str] = ("index", "index")  # of the elements in an aligned tensor, and in a misaligned one

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def offsets(self) -> str:
        if len(self.shape) == 1:
            return f"tl.arange(0, {self.size})"
        return f"(tl.arange(0, {self.shape[0]})[:, None] * {BLOCK} + tl.arange(0, {BLOCK})[None, :])"


def strips_at_once(kernel_pass: Pass) -> int:
    return NORM_STRIPS if len(kernel_pass.operands) == 1 and not kernel_pass.stores else 1


@functools.cache
def source(kernel_pass: Pass, is_amd: bool = IS_AMD) -> str:
    kernel_pass = kernel_pass.with_subnormals or kernel_pass
    work = [
        *(f"address{n} = tl.load(entry + {ADDRESSES + n})" for n in range(table_width(kernel_pass) - ADDRESSES)),
        *([f"stop = tl.where(tl.load(numbers + {PROCEED}) != 0, stop, start)"] if kernel_pass.stores else []),
        *_instructions(kernel_pass, None),
        *(_tiled(kernel_pass) if kernel_pass.is_tiled else _flat(kernel_pass, is_amd)),
    ]
    return _KERNEL.format(width=table_width(kernel_pass), work=indent(work, 1))


def _real(kernel_pass: Pass) -> str:
    return _HELD_AS[kernel_pass.real][0]


def _instructions(kernel_pass: Pass, strip: _Strip | None) -> list[str]:
    """The lines for a strip, or without one those that are the same for a whole chunk."""
    spellings = SPELLINGS | (_EXACT_FP32 if kernel_pass.real == torch.float32 else {})
    spellings |= _WITH_MASK if strip and not strip.is_whole else {}
    lines = spell(kernel_pass.instructions, spellings, real=_real(kernel_pass), shape=strip and strip.shape)
    return [
        line for line, code in zip(lines, kernel_pass.instructions) if (code.op in _ONCE_A_CHUNK) == (strip is None)
    ]


def _access(number: int, operand: Operand, statement: str, strip: _Strip, is_tiled: bool) -> list[str]:
    """Lines that load or store one operand. `statement` has a field for the pointers, and one for the mask."""
    pointer = f"address{number}.to(tl.pointer_type({_HELD_AS[operand.dtype][0]}))"
    mask = "" if strip.is_whole else ", mask=mask"
    if operand.per_block and is_tiled:  # a tile's rows do not begin where blocks do
        return [statement.format(f"{pointer} + index // {BLOCK}", mask)]
    if operand.per_block:
        return [statement.format(f"{pointer} + block", "" if strip.is_whole else f", mask=block * {BLOCK} < stop")]
    if operand.per != Per.ELEMENT:
        return [statement.format(f"{pointer} + {operand.per.name.lower()} + index * 0", mask)]
    if not strip.is_whole:
        return [statement.format(f"{pointer} + index", mask)]
    aligned, misaligned = strip.places
    # Each tensor is tested by itself, so that a misaligned gradient leaves the others their 128-bit accesses.
    # The hint must sit directly on a cast of its own, or it would leak into the other branch.
    return [
        f"if address{number} % 16 == 0:",
        "    " + statement.format(f"tl.multiple_of({pointer}, 16) + {aligned}", ""),
        "else:",
        "    " + statement.format(f"{pointer} + {misaligned}", ""),
    ]


def _elements(kernel_pass: Pass, strip: _Strip) -> list[str]:
    """Lines that load, compute and store the elements at `index`."""
    loaded = [code.detail for code in kernel_pass.instructions if code.op == "load"]
    tag = f"of_{'x'.join(map(str, strip.shape))}"  # Triton wants a name to keep its shape
    lines = []
    for n in loaded:
        lines += _access(n, kernel_pass.operands[n], f"raw{n}{tag} = tl.load({{}}{{}})", strip, kernel_pass.is_tiled)
    for n in loaded:
        lines.append(
            f"element{n} = "
            + _HELD_AS[kernel_pass.operands[n].dtype][1].format(f"raw{n}{tag}", real=_real(kernel_pass))
        )
    lines += _instructions(kernel_pass, strip)
    for n, value in kernel_pass.stores.items():
        lines.append(f"new{n}{tag} = " + _HELD_AS[kernel_pass.operands[n].dtype][2].format(f"v{value}"))
    if kernel_pass.encodes_blocks:
        lines.append("tl.debug_barrier()")  # all threads must have read a block's scale before one replaces it
    for n in kernel_pass.stores:
        lines += _access(n, kernel_pass.operands[n], f"tl.store({{}}, new{n}{tag}{{}})", strip, kernel_pass.is_tiled)
    return lines


def _places(kernel_pass: Pass, is_amd: bool) -> tuple[str, str]:
    """Blocks make registers scarce. In the longer forms of `index`, no address is held for each element."""
    if not kernel_pass.has_blocks:
        return "index", "index"
    aligned = "index" if is_amd else "first + offsets"  # in which AMD's compiler loses the alignment
    return aligned, "origin + (offsets + (first - origin).to(tl.int32))"


def _loop(kernel_pass: Pass, size: int, is_whole: bool, sums: list[str], is_amd: bool) -> list[str]:
    # With a row for each block, whatever depends only on a block's scale is done once for the row.
    strip = _Strip(
        (size // BLOCK, BLOCK) if kernel_pass.has_blocks else (size,), is_whole, _places(kernel_pass, is_amd)
    )
    first = f"tl.multiple_of(start & -{size}, {size})" if is_whole else "start"
    lines = [f"first, offsets = {first}, {strip.offsets}", "index = first + offsets"]
    if not is_whole:
        lines.append("mask = index < stop")
    if kernel_pass.has_blocks:
        lines.append(f"block = (start >> {BLOCK.bit_length() - 1}) + tl.arange(0, {strip.shape[0]})[:, None]")
    if kernel_pass.reads_rows_or_columns:
        lines += _ROW_AND_COLUMN.splitlines()
    lines += [*_elements(kernel_pass, strip), *sums, f"start += {size}"]
    return [f"while start + {size} <= stop:" if is_whole else "while start < stop:", *(f"    {line}" for line in lines)]


def _flat(kernel_pass: Pass, is_amd: bool) -> list[str]:
    strips = strips_at_once(kernel_pass)
    before, whole, masked, after = ["origin = start"], [], [], []
    for n, (value, _, squared, _) in enumerate(kernel_pass.sums):
        is_scaled = squared and kernel_pass.real == torch.float32
        term, wide = ("term * term", "wide * wide") if squared else ("term", "wide")
        for k, scale in enumerate(_SQUARE_SCALES if is_scaled else [1.0]):
            before.append(f"lanes{n}_{k} = tl.zeros(({STRIP},), {_real(kernel_pass)})")
            whole.append(f"term = v{value} * {scale!r}")
            whole.append(f"lanes{n}_{k} += tl.sum(tl.reshape({term}, ({strips}, {STRIP})), 0)")
        lanes = f"lanes{n}_0.to(tl.float64)"
        if is_scaled:
            fine, coarse = (
                f"lanes{n}_{k}.to(tl.float64) * tl.full((), {s**-2!r}, tl.float64)"
                for k, s in enumerate(_SQUARE_SCALES)
            )
            lanes = f"tl.where(lanes{n}_0 < 3e38, {fine}, {coarse})"
        before.append(f"rest{n} = tl.zeros(({_MASKED_STRIP},), tl.float64)")
        masked.append(f"wide = tl.reshape(masked(mask, v{value}), ({_MASKED_STRIP},)).to(tl.float64)")
        masked.append(f"rest{n} += {wide}")
        total = f"tl.sum({lanes}, 0) + tl.sum(rest{n}, 0)"
        after.append(f"tl.store(per_chunk + {n} * tl.num_programs(0) + chunk, {total})")
    loops = _loop(kernel_pass, strips * STRIP, True, whole, is_amd) + _loop(
        kernel_pass, _MASKED_STRIP, False, masked, is_amd
    )
    return [*before, *loops, *after]


def _tiled(kernel_pass: Pass) -> list[str]:
    shape = (_ROWS_AT_ONCE, TILE_COLUMNS)
    before, body, after = ["pass"], _elements(kernel_pass, _Strip(shape, is_whole=False)), ["pass"]
    for n, (value, per, *_) in enumerate(kernel_pass.sums):
        partial = f"address{len(kernel_pass.operands) + n}.to(tl.pointer_type({_real(kernel_pass)}))"
        if per == Per.ROW:
            place = f"{partial} + tile_column * matrices * rows + strip_rows"
            body.append(f"tl.store({place}, tl.sum(masked(mask, v{value}), 1), mask=strip_rows < bottom)")
        else:
            place = f"{partial} + (tile_row * matrices + matrix) * columns + within_row"
            before.append(f"total{n} = tl.zeros({shape}, {_real(kernel_pass)})")
            body.append(f"total{n} += masked(mask, v{value})")
            after.append(f"tl.store({place}, tl.sum(total{n}, 0), mask=within_row < columns)")
    return _TILES.format(before=indent(before, 1), body=indent(body, 2), after=indent(after, 1)).splitlines()
