"""The source of the Triton kernels. The helpers that they call are in `kernels`."""

from __future__ import annotations

import functools

import torch

from ...compiler.program import BLOCK, PROCEED, Operand, Pass
from ...rules.value import Per
from ..addresses import ADDRESSES, COLUMNS, FIRST_CHUNK, MATRICES, ROWS, SPAN, TILE_ROWS, UNITS, table_width
from ..codegen import OPERATORS, indent, spell

# Eight elements a thread make a 128-bit access even in 16-bit types. Never autotune: that reruns the update.
STRIP, _THREADS = 1024, 128
NORM_STRIPS = 4  # a pass that reads one tensor takes this many at once, to keep enough loads in flight
_MASKED_STRIP = 256  # each masked element holds its own addresses, and a whole strip of those would spill
TILE_COLUMNS, _ROWS_AT_ONCE = 256, 4

# Squares are summed in fp32 at two scales, since fp64 is slow on consumer cards. The first covers sizes from 1e-31
# to 1e6, and the second takes over where the first has overflowed.
_SQUARE_SCALES = (2.0**40, 2.0**-70)

_SPELLINGS = {
    **OPERATORS,
    "load": "element{detail}",
    "number": "tl.load(numbers + {detail}).to(REAL)",
    "literal": "tl.full((), {detail!r}, REAL)",
    "spread": "tl.broadcast_to({0}, SHAPE)",
    "abs": "tl.abs({0})",
    "sqrt": "tl.sqrt({0})",
    "sign": "({0} > 0).to(REAL) - ({0} < 0).to(REAL)",
    "maximum": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "where": "tl.where({0}, {1}, {2})",
    "round_bfloat16": "round_bfloat16({0})",
    "round_float16": "{0}.to(tl.float16).to(tl.float32)",
    "to_bits": "{0}.to(tl.float32).to(tl.int32, bitcast=True)",
    "from_bits": "{0}.to(tl.float32, bitcast=True).to(REAL)",
    "integer": "tl.full((), {detail}, tl.int32)",
    "index": "index.to(tl.int32)",
    "seed": "tl.load(numbers + {detail}).to(tl.int64).to(tl.int32)",
    "block_max": f"block_max(VALID({{0}}), SIZE, {BLOCK})",
    "int_add": "tl.add({0}, {1}, sanitize_overflow=False)",
    "int_sub": "{0} - {1}",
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
_ONCE_A_CHUNK = ("number", "seed", "integer", "literal")

# bf16 is held as integers, because the interpreter converts it wrongly: (type in memory, load, store).
_HELD_AS = {
    torch.float64: ("tl.float64", "{}.to(REAL)", "{}.to(tl.float64)"),
    torch.float32: ("tl.float32", "{}.to(REAL)", "{}.to(tl.float32)"),
    torch.bfloat16: ("tl.int16", "from_bfloat16({}).to(REAL)", "to_bfloat16({})"),
    torch.float16: ("tl.float16", "{}.to(REAL)", "{}.to(tl.float16)"),
    torch.int16: ("tl.int16", "{}.to(tl.int32)", "{}.to(tl.int16)"),
    torch.uint8: ("tl.uint8", "{}.to(tl.int32)", "{}.to(tl.uint8)"),
}

_KERNEL = f"""
def kernel(table, tensors, all_numbers, per_chunk):
    chunk = tl.program_id(0)
    tensor = tensor_of(table, {{width}}, tensors, chunk)
    entry, numbers = table + tensor * {{width}}, all_numbers + tensor * {{number_count}}
    matrices, rows, columns = tl.load(entry + {MATRICES}), tl.load(entry + {ROWS}), tl.load(entry + {COLUMNS})
    start = (chunk - tl.load(entry + {FIRST_CHUNK})) * tl.load(entry + {SPAN})
    stop = tl.minimum(start + tl.load(entry + {SPAN}), tl.load(entry + {UNITS}))
    {{work}}
"""

# Only the strip's start is divided in 64 bits, which is slow.
_ROW_AND_COLUMN = """past = (start % columns).to(tl.int32) + tl.arange(0, SIZE)
row = start // columns + past // columns.to(tl.int32)
later = ((start // columns % rows).to(tl.int32) + past // columns.to(tl.int32)) // rows.to(tl.int32)
column = (start // columns // rows + later) * columns + past % columns.to(tl.int32)"""

_TILES = f"""down, across = tl.cdiv(rows, {TILE_ROWS}), tl.cdiv(columns, {TILE_COLUMNS})
while start < stop:
    matrix, tile_row, tile_column = start // (down * across), start // across % down, start % across
    within_row = tile_column * {TILE_COLUMNS} + tl.arange(0, {TILE_COLUMNS})
    column = (matrix * columns + within_row)[None, :]
    top = matrix * rows + tile_row * {TILE_ROWS}
    bottom = tl.minimum(top + {TILE_ROWS}, (matrix + 1) * rows)
    {{before}}
    while top < bottom:
        own_rows = top + tl.arange(0, {_ROWS_AT_ONCE})
        row = own_rows[:, None]
        index = row * columns + within_row[None, :]
        mask = (row < bottom) & (within_row[None, :] < columns)
        {{body}}
        top += {_ROWS_AT_ONCE}
    {{after}}
    start += 1"""


def launch_options(is_amd: bool) -> dict[str, int | bool]:
    """Without fused multiply-adds, a GPU rounds as the CPU kernel and the interpreter do."""
    return {"num_warps": _THREADS // (64 if is_amd else 32), "enable_fp_fusion": False}


def strips_at_once(walk: Pass) -> int:
    return NORM_STRIPS if len(walk.operands) == 1 and not walk.stores else 1


@functools.cache
def source(walk: Pass) -> str:
    spelt = spell(walk, _SPELLINGS | _EXACT_FP32 if walk.real == torch.float32 else _SPELLINGS)
    once = [line for line, own in zip(spelt, walk.instructions) if own.op in _ONCE_A_CHUNK]
    body = [line for line in spelt if line not in once]
    work = [
        *(f"address{n} = tl.load(entry + {ADDRESSES + n})" for n in range(table_width(walk) - ADDRESSES)),
        *([f"stop = tl.where(tl.load(numbers + {PROCEED}) != 0, stop, start)"] if walk.stores else []),
        *once,
        *(_tiled(walk, body) if walk.is_tiled else _flat(walk, body)),
    ]
    text = _KERNEL.format(width=table_width(walk), number_count=walk.number_count, work=indent(work, 1))
    return text.replace("REAL", _HELD_AS[walk.real][0])


def _access(number: int, operand: Operand, statement: str, is_whole: bool) -> list[str]:
    """Lines that load or store one operand. `statement` has a field for the pointers, and one for the mask."""
    pointer = f"address{number}.to(tl.pointer_type({_HELD_AS[operand.dtype][0]}))"
    if operand.per_block or operand.per != Per.ELEMENT:
        where = f"index // {BLOCK}" if operand.per_block else f"{operand.per.name.lower()} + index * 0"
        return [statement.format(f"{pointer} + {where}", "" if is_whole else ", mask=mask")]
    if not is_whole:
        return [statement.format(f"{pointer} + index", ", mask=mask")]
    # Each tensor is tested by itself, so that a misaligned gradient leaves the others their 128-bit accesses.
    # The hint must sit directly on a cast of its own, or it would leak into the other branch.
    return [
        f"if address{number} % 16 == 0:",
        "    " + statement.format(f"tl.multiple_of({pointer}, 16) + index", ""),
        "else:",
        "    " + statement.format(f"{pointer} + index", ""),
    ]


def _elements(walk: Pass, body: list[str], shape: tuple[int, ...], is_whole: bool) -> list[str]:
    """Lines that load, compute and store the elements at `index`: all of them, or those in `mask`."""
    loaded = [own.detail for own in walk.instructions if own.op == "load"]
    tag = f"of_{'x'.join(map(str, shape))}"  # Triton wants a name to keep its shape
    lines = [
        line for n in loaded for line in _access(n, walk.operands[n], f"raw{n}{tag} = tl.load({{}}{{}})", is_whole)
    ]
    lines += [f"element{n} = " + _HELD_AS[walk.operands[n].dtype][1].format(f"raw{n}{tag}") for n in loaded]
    lines += body
    if walk.encodes_blocks:
        lines.append("tl.debug_barrier()")  # all threads must have read a block's scale before one replaces it
    for n, value in walk.stores.items():
        operand = walk.operands[n]
        statement = f"tl.store({{}}, {_HELD_AS[operand.dtype][2].format(f'v{value}')}{{}})"
        if operand.per_block:
            statement = statement.replace("{})", f", mask=(index % {BLOCK} == 0) & (index < stop))")
        lines += _access(n, operand, statement, is_whole)
    valid = "(" if is_whole else "masked(mask, "
    return [line.replace("VALID(", valid).replace("SHAPE", str(shape)).replace("SIZE", str(shape[0])) for line in lines]


def _flat(walk: Pass, body: list[str]) -> list[str]:
    strips = strips_at_once(walk)
    size = strips * STRIP
    position = _ROW_AND_COLUMN.splitlines() if walk.reads_rows_or_columns else []

    def loop(condition: str, head: list[str], size: int, is_whole: bool, tail: list[str]) -> list[str]:
        lines = [*head, *(line.replace("SIZE", str(size)) for line in position)]
        lines += [*_elements(walk, body, (size,), is_whole), *tail, f"start += {size}"]
        return [f"while {condition}:", *(f"    {line}" for line in lines)]

    before, whole, masked, after = [], [], [], []
    for n, (value, _, squared) in enumerate(walk.sums):
        is_scaled = squared and walk.real == torch.float32
        for k, scale in enumerate(_SQUARE_SCALES if is_scaled else [1.0]):
            before.append(f"lanes{n}_{k} = tl.zeros(({STRIP},), REAL)")
            whole.append(f"term = v{value} * {scale!r}")
            whole.append(f"lanes{n}_{k} += tl.sum(tl.reshape(term{' * term' * squared}, ({strips}, {STRIP})), 0)")
        lanes = f"lanes{n}_0.to(tl.float64)"
        if is_scaled:
            fine, coarse = (
                f"lanes{n}_{k}.to(tl.float64) * tl.full((), {s**-2!r}, tl.float64)"
                for k, s in enumerate(_SQUARE_SCALES)
            )
            lanes = f"tl.where(lanes{n}_0 < 3e38, {fine}, {coarse})"
        before.append(f"rest{n} = tl.zeros(({_MASKED_STRIP},), tl.float64)")
        masked += [f"wide = masked(mask, v{value}).to(tl.float64)", f"rest{n} += wide{' * wide' * squared}"]
        total = f"tl.sum({lanes}, 0) + tl.sum(rest{n}, 0)"
        after.append(f"tl.store(per_chunk + {n} * tl.num_programs(0) + chunk, {total})")
    whole_index = f"index = tl.multiple_of(start // {size} * {size}, {size}) + tl.arange(0, {size})"
    masked_index = [f"index = start + tl.arange(0, {_MASKED_STRIP})", "mask = index < stop"]
    return [
        *before,
        *loop(f"start + {size} <= stop", [whole_index], size, True, whole),
        *loop("start < stop", masked_index, _MASKED_STRIP, False, masked),
        *after,
    ]


def _tiled(walk: Pass, body: list[str]) -> list[str]:
    shape = (_ROWS_AT_ONCE, TILE_COLUMNS)
    before, body, after = ["pass"], _elements(walk, body, shape, is_whole=False), ["pass"]
    for n, (value, per, _) in enumerate(walk.sums):
        partial = f"address{len(walk.operands) + n}.to(tl.pointer_type(REAL))"
        if per == Per.ROW:
            place = f"{partial} + tile_column * matrices * rows + own_rows"
            body.append(f"tl.store({place}, tl.sum(masked(mask, v{value}), 1), mask=own_rows < bottom)")
        else:
            place = f"{partial} + (tile_row * matrices + matrix) * columns + within_row"
            before.append(f"total{n} = tl.zeros({shape}, REAL)")
            body.append(f"total{n} += masked(mask, v{value})")
            after.append(f"tl.store({place}, tl.sum(total{n}, 0), mask=within_row < columns)")
    return _TILES.format(before=indent(before, 1), body=indent(body, 2), after=indent(after, 1)).splitlines()
