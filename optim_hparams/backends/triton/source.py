"""The source of the kernels that walk the table. The helpers that they call are in `kernels`."""

from __future__ import annotations

import functools

import torch

from ..batch import CLIPPED_TOTAL, FIRST_TENSOR, NORM_EPS, TOTAL
from ..program import GRAD, THRESHOLD, Program
from ..source import OPERATORS, indent, spell
from ..table import ADDRESSES, CLIPPED, FIRST_CHUNK, NUMEL, SCALAR_ROW, SEED

# Eight elements a thread make a 128-bit access even in 16-bit types. Never autotune: that reruns the update.
BLOCK, _THREADS = 1024, 128
CHUNK = 4 * BLOCK
_MASKED_BLOCK = 256  # each masked element holds its own addresses, and a whole block of those would spill

_SPELLINGS = {
    **OPERATORS,
    "load": "element{detail}.to(REAL)",
    "neg": "-{0}",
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
    "int_add": "tl.add({0}, {1}, sanitize_overflow=False)",
    "int_mul": "({0}.to(tl.int64) * {1}).to(tl.int32)",  # it must wrap, and Triton 3.2 has no tl.mul
    "and": "{0} & {1}",
    "xor": "{0} ^ {1}",
    "shift_right": "{0} >> {1}",
}
# In fp32 the plain forms are approximations; in fp64 they are exact, and these do not exist.
_EXACT_FP32 = {"sqrt": "tl.sqrt_rn({0})", "div": "tl.div_rn({0}, {1})"}

# bf16 is held as integers, because the interpreter converts it wrongly: (storage type, load, store).
_STORAGE = {
    torch.float64: ("tl.float64", "{}", "{}"),
    torch.float32: ("tl.float32", "{}", "{}.to(tl.float32)"),
    torch.bfloat16: ("tl.int16", "from_bfloat16({})", "to_bfloat16({})"),
    torch.float16: ("tl.float16", "{}", "{}.to(tl.float16)"),
}

# Whole, aligned blocks take the first loop, which compiles to 128-bit accesses. Its alignment hint must sit
# directly on the cast, and the second loop casts anew so that the hint cannot leak into it.
_KERNEL = """
def kernel(table, owners, {arguments}):
    chunk = tl.program_id(0)
    tensor = tl.load(owners + chunk).to(tl.int64)
    row = table + tensor * {width}
    start = (chunk - tl.load(row + {first_chunk})) * {chunk}
    stop = tl.minimum(start + {chunk}, tl.load(row + {numel}))
    {setup}
    while (({addresses}) % 16 == 0) & (start + {block} <= stop):
        {whole}
        start += {block}
    while start < stop:
        {partial}
        start += {masked_block}
    {finish}
"""


def launch_options(is_amd: bool) -> dict[str, int | bool]:
    """Without fused multiply-adds, a GPU rounds as the CPU kernel and the interpreter do."""
    options = {"num_warps": _THREADS // (64 if is_amd else 32), "enable_fp_fusion": False}
    # Left to itself, NVIDIA's assembler sometimes spills a few registers to fit one more block.
    return options if is_amd else {**options, "maxnreg": 255}


def _kernel(
    arguments: str,
    width: int,
    dtypes: list[torch.dtype],
    setup: list[str],
    body: list[str],
    stores: dict[int, int],
    finish: list[str],
) -> str:
    """A kernel that runs `body` on each block of its chunk, with tensor `n` loaded as `element<n>`.

    `SIZE` in the body stands for the block's size.
    """

    def block(whole: bool) -> list[str]:
        start = f"tl.multiple_of(start // {BLOCK} * {BLOCK}, {BLOCK})" if whole else "start"
        size = BLOCK if whole else _MASKED_BLOCK
        lines = [f"index = {start} + tl.arange(0, {size})"]
        mask = "" if whole else ", mask=index < stop"
        for n, dtype in enumerate(dtypes):
            held_as, load, _ = _STORAGE[dtype]
            cast = f"address{n}.to(tl.pointer_type({held_as}))"
            lines.append(f"tensor{n} = {f'tl.multiple_of({cast}, 16)' if whole else cast} + index")
            lines.append(f"element{n} = " + load.format(f"tl.load(tensor{n}{mask}{mask and ', other=0'})"))
        saves = [f"tl.store(tensor{n}, {_STORAGE[dtypes[n]][2].format(f'v{v}')}{mask})" for n, v in stores.items()]
        return lines + [line.replace("SIZE", str(size)) for line in body] + saves

    addresses = [f"address{n} = tl.load(row + {ADDRESSES + n})" for n in range(len(dtypes))]
    return _KERNEL.format(
        arguments=arguments, width=width, first_chunk=FIRST_CHUNK, numel=NUMEL, chunk=CHUNK, block=BLOCK,
        masked_block=_MASKED_BLOCK,
        addresses=" | ".join(f"address{n}" for n in range(len(dtypes))),
        setup=indent(addresses + setup, 1), finish=indent(finish, 1),
        whole=indent(block(whole=True), 2), partial=indent(block(whole=False), 2),
    )  # fmt: skip


@functools.cache
def update_source(program: Program) -> str:
    count = len(program.formulas)
    setup = [f"numbers = scalars + tl.load(row + {SCALAR_ROW}) * {count}"]
    setup += [f"scalar{n} = tl.load(numbers + {n}).to(REAL)" for n in range(count)]
    setup.append(f"seed = tl.load(row + {SEED}).to(tl.int32)")
    if program.scales_gradient:
        square = CLIPPED_TOTAL if program.variant.clip == "norm" else f"{FIRST_TENSOR} + tensor"
        setup += [
            f"ratio = tl.load(numbers + {THRESHOLD}) / (tl.sqrt(tl.load(squares + {square})) + {NORM_EPS})",
            f"clip_factor = tl.where((ratio > 1) | (tl.load(row + {CLIPPED}) == 0), 1.0, ratio.to(REAL))",
        ]
    if program.variant.skip_nonfinite:
        setup.append(f"stop = tl.where(is_finite(tl.load(squares + {TOTAL})), stop, start)")
    spellings = _SPELLINGS | _EXACT_FP32 if program.compute_dtype == torch.float32 else _SPELLINGS
    width = ADDRESSES + len(program.dtypes)
    text = _kernel("scalars, squares", width, program.dtypes, setup, spell(program, spellings), program.stores, [])
    return text.replace("REAL", _STORAGE[program.compute_dtype][0])


@functools.cache
def measure_source(dtype: torch.dtype, width: int) -> str:
    setup = [f"sums{size} = tl.zeros(({size},), tl.float64)" for size in (BLOCK, _MASKED_BLOCK)]
    body = [f"wide = element{GRAD}.to(tl.float64)", "sumsSIZE += wide * wide"]
    finish = [
        f"total = tl.sum(sums{BLOCK}, 0) + tl.sum(sums{_MASKED_BLOCK}, 0)",
        f"tl.store(per_chunk + chunk, tl.where(tl.load(row + {CLIPPED}) != 0, total, 0.0))",
        "tl.store(per_chunk + tl.num_programs(0) + chunk, total)",
    ]
    return _kernel("per_chunk", width, [dtype], setup, body, {}, finish)
