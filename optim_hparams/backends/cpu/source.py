"""The source of the loops over one chunk. The names that they use are defined in `compiler`."""

from __future__ import annotations

import functools

import torch

from ..program import GRAD, Program
from ..source import OPERATORS, indent, spell
from ..table import ADDRESSES, SCALAR_ROW, SEED

# Numba widens integer arithmetic to 64 bits; the casts let LLVM narrow it again.
_SPELLINGS = {
    **OPERATORS,
    "load": "real(element{detail})",
    "neg": "-{0}",
    "abs": "abs({0})",
    "sqrt": "sqrt({0})",
    "sign": "real({0} > 0) - real({0} < 0)",
    "maximum": "select(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "select(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "where": "select({0}, {1}, {2})",
    "round_bfloat16": "round_bfloat16({0})",
    "round_float16": "from_float16(to_float16({0}))",
    "to_bits": "to_bits(float32({0}))",
    "from_bits": "real(from_bits({0}))",
    "integer": "int32({detail})",
    "index": "int32(i)",
    "int_add": "int32({0} + {1})",
    "int_mul": "int32({0} * {1})",
    "and": "int32({0} & {1})",
    "xor": "int32({0} ^ {1})",
    "shift_right": "int32({0} >> {1})",
}

# Numba has no 16-bit floats on the CPU, so they are held as integers: (storage type, load, store).
_STORAGE = {
    torch.float64: ("float64", "{}", "{}"),
    torch.float32: ("float32", "{}", "{}"),
    torch.bfloat16: ("int16", "from_bfloat16({})", "to_bfloat16(float32({}))"),
    torch.float16: ("int16", "from_float16({})", "to_float16({})"),
}

_UPDATE = """
real = {real}

def run_chunk(row, chunk, start, stop, numbers, factor):
    clip_factor = real(factor)
    seed = int32(row[{seed}])
    {setup}
    for i in range(start, stop):
        {body}
"""

_MEASURE = """
def run_chunk(row, chunk, start, stop, numbers, factor):
    grad = pointer(row[{address}], {storage})
    total = 0.0
    for i in range(start, stop):
        total = add_square(total, float64({element}))
    numbers[chunk] = total
"""


@functools.cache
def update_source(program: Program) -> str:
    storage = [_STORAGE[dtype] for dtype in program.dtypes]
    width = len(program.formulas)
    setup = [f"scalar{n} = real(numbers[row[{SCALAR_ROW}] * {width} + {n}])" for n in range(width)]
    setup += [f"tensor{n} = pointer(row[{ADDRESSES + n}], {held_as})" for n, (held_as, _, _) in enumerate(storage)]
    body = [f"element{n} = " + load.format(f"tensor{n}[i]") for n, (_, load, _) in enumerate(storage)]
    body += spell(program, _SPELLINGS)
    body += [f"tensor{n}[i] = " + storage[n][2].format(f"v{value}") for n, value in program.stores.items()]
    real = _STORAGE[program.compute_dtype][0]
    return _UPDATE.format(real=real, seed=SEED, setup=indent(setup, 1), body=indent(body, 2))


@functools.cache
def measure_source(dtype: torch.dtype) -> str:
    held_as, load, _ = _STORAGE[dtype]
    return _MEASURE.format(address=ADDRESSES + GRAD, storage=held_as, element=load.format("grad[i]"))
