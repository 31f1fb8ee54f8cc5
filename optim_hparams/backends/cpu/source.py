"""The source of the kernels. The names that they use are defined in `compiler`."""

from __future__ import annotations

import functools

import torch

from ..program import GRAD, Program
from ..source import OPERATORS, indent, spell
from ..table import ADDRESSES, FIRST_CHUNK, NUMEL, SCALAR_ROW, SEED
from . import job

# The processor's own prefetcher stops at each page; asking for lines ahead, a tile at a time, does not.
_LINE_BYTES = 64
_UPDATE_TILE, _UPDATE_AHEAD = 64, 512  # elements
_MEASURE_TILE, _MEASURE_AHEAD = 256, 1024

_SPELLINGS = {
    **OPERATORS,
    "load": "REAL(element{detail})",
    "neg": "-{0}",
    "abs": "abs({0})",
    "sqrt": "sqrt({0})",
    "sign": "REAL({0} > 0) - REAL({0} < 0)",
    "maximum": "select(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "select(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "where": "select({0}, {1}, {2})",
    "round_bfloat16": "round_bfloat16({0})",
    "round_float16": "from_float16(to_float16({0}))",
    "to_bits": "to_bits(float32({0}))",
    "from_bits": "REAL(from_bits({0}))",
    "integer": "int32({detail})",
    "index": "int32(i)",
    "int_add": "int_add({0}, {1})",
    "int_mul": "int_mul({0}, {1})",
    "and": "int_and_({0}, {1})",
    "xor": "int_xor({0}, {1})",
    "shift_right": "int_ashr({0}, {1})",
}

# Numba has no 16-bit floats on the CPU, so they are held as integers: (storage type, load, store).
_STORAGE = {
    torch.float64: ("float64", "{}", "{}"),
    torch.float32: ("float32", "{}", "{}"),
    torch.bfloat16: ("int16", "from_bfloat16({})", "to_bfloat16(float32({}))"),
    torch.float16: ("int16", "from_float16({})", "to_float16({})"),
}

# Any number of threads may enter it with the same job; each takes the next chunk until none is left.
_KERNEL = f"""
def kernel(address):
    prefer_wide_vectors()
    job = pointer(address, int64)
    table, width = pointer(job[{job.TABLE}], int64), job[{job.TABLE_WIDTH}]
    numbers = pointer(job[{job.NUMBERS}], float64)
    tensor = 0
    chunk = take_next(address + {8 * job.NEXT_CHUNK})
    while chunk < job[{job.CHUNKS}]:
        while tensor + 1 < job[{job.TENSORS}] and table[(tensor + 1) * width + {FIRST_CHUNK}] <= chunk:
            tensor += 1
        row = pointer(job[{job.TABLE}] + 8 * tensor * width, int64)
        start = (chunk - row[{FIRST_CHUNK}]) * {job.CHUNK}
        stop = select(start + {job.CHUNK} < row[{NUMEL}], start + {job.CHUNK}, row[{NUMEL}])
        {{setup}}
        for tile in range(start, stop, {{tile}}):
            {{prefetches}}
            for i in range(tile, select(tile + {{tile}} < stop, tile + {{tile}}, stop)):
                {{body}}
        {{finish}}
        chunk = take_next(address + {8 * job.NEXT_CHUNK})
"""


def _kernel(dtypes: list[torch.dtype], tile: int, ahead: int, setup: list[str], body: list[str], finish: str) -> str:
    """A loop that runs `body` on each element of a chunk, with tensor `n` loaded as `element<n>`."""
    pointers, prefetches, loads = [], [], []
    for n, dtype in enumerate(dtypes):
        held_as, load, _ = _STORAGE[dtype]
        pointers += [f"address{n} = row[{ADDRESSES + n}]", f"tensor{n} = pointer(address{n}, {held_as})"]
        prefetches += [
            f"prefetch(address{n} + tile * {dtype.itemsize} + {ahead * dtype.itemsize + line})"
            for line in range(0, tile * dtype.itemsize, _LINE_BYTES)
        ]
        loads.append(f"element{n} = " + load.format(f"tensor{n}[i]"))
    parts = {"setup": indent(pointers + setup, 2), "prefetches": indent(prefetches, 3), "body": indent(loads + body, 4)}
    return _KERNEL.format(tile=tile, finish=finish, **parts)


@functools.cache
def update_source(program: Program) -> str:
    width = len(program.formulas)
    setup = [f"clip_factor = REAL(pointer(job[{job.FACTORS}], float64)[tensor])", f"seed = int32(row[{SEED}])"]
    setup += [f"scalar{n} = REAL(numbers[row[{SCALAR_ROW}] * {width} + {n}])" for n in range(width)]
    stores = [f"tensor{n}[i] = " + _STORAGE[program.dtypes[n]][2].format(f"v{v}") for n, v in program.stores.items()]
    text = _kernel(program.dtypes, _UPDATE_TILE, _UPDATE_AHEAD, setup, spell(program, _SPELLINGS) + stores, "")
    return text.replace("REAL", _STORAGE[program.compute_dtype][0])


@functools.cache
def measure_source(dtype: torch.dtype) -> str:
    body = [f"total = add_square(total, float64(element{GRAD}))"]
    return _kernel([dtype], _MEASURE_TILE, _MEASURE_AHEAD, ["total = 0.0"], body, "numbers[chunk] = total")
