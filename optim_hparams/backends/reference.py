"""Passes in plain NumPy: simple enough to check the kernels against.

A pass over elements is too slow this way for anything else. A ledger pass is not, so the `torch` back end uses these.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..compiler.columns import PROCEED
from ..compiler.host import NUMPY_OPS
from ..compiler.program import BLOCK, Instruction, LedgerPass, Pass
from ..rules.value import Per

# NumPy has no bf16, so its bits are held in an int16.
HELD_AS: dict[torch.dtype, Any] = {
    torch.float64: np.float64, torch.float32: np.float32, torch.float16: np.float16,
    torch.bfloat16: np.int16, torch.int16: np.int16, torch.uint8: np.uint8,
}  # fmt: skip


def _bits(x: Any) -> np.ndarray:
    return np.asarray(x, np.float32).view(np.int32)


def _round_bfloat16(x: np.ndarray) -> np.ndarray:
    rounded = (_bits(x) + 0x7FFF + (_bits(x) >> 16 & 1)) & -0x10000
    return np.where(x == x, rounded.view(np.float32), x)


def _block_max(x: np.ndarray) -> np.ndarray:
    return np.repeat(np.maximum.reduceat(x, np.arange(0, len(x), BLOCK)), BLOCK)[: len(x)]


_OPS: dict[str, Callable[..., Any]] = {
    **NUMPY_OPS, "spread": lambda x: x, "hold": lambda x: x, "block_max": _block_max,
    "int_add": np.add, "int_sub": np.subtract, "int_mul": np.multiply, "int_max": np.maximum, "int_min": np.minimum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "shift_left": np.left_shift, "shift_right": np.right_shift,
    "to_bits": _bits, "from_bits": lambda x: x.view(np.float32),
    "round_bfloat16": _round_bfloat16, "round_float16": lambda x: x.astype(np.float16),
}  # fmt: skip


def widened(array: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    return (array.astype(np.int32) << 16).view(np.float32) if dtype == torch.bfloat16 else array


def narrowed(values: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    return (_bits(values) >> 16 if dtype == torch.bfloat16 else values).astype(HELD_AS[dtype])


def run(kernel_pass: Pass, arrays: Sequence[np.ndarray], shape: Sequence[int], numbers: np.ndarray) -> list[np.ndarray]:
    """Update the flat `arrays`, one for each operand, and give the sums. `shape` is matrices, rows and columns."""
    matrices, rows, columns = shape
    index = np.arange(matrices * rows * columns)
    places = {Per.ELEMENT: index, Per.ROW: index // columns}
    places[Per.COLUMN] = index // (rows * columns) * columns + index % columns

    values: list[np.ndarray] = []
    for op, args, detail, kind in kernel_pass.instructions:
        if op == "load":
            operand = kernel_pass.operands[detail]
            value = widened(arrays[detail], operand.dtype)[index // BLOCK if operand.per_block else places[operand.per]]
        elif op in ("number", "seed"):
            value = numbers[detail].astype(np.int64 if op == "seed" else np.float64)
        elif op in ("integer", "literal"):
            value = np.array(detail)
        elif op == "seeded_index":
            value = (index + values[args[0]]) * values[args[1]]
        else:
            value = _OPS[op](*(values[arg] for arg in args))
        dtype = {"float": HELD_AS[kernel_pass.real], "int": np.int32, "bool": bool}[kind]
        values.append(np.broadcast_to(value.astype(dtype), index.shape))

    if kernel_pass.stores and not numbers[PROCEED]:
        return [np.zeros(1) for _ in kernel_pass.sums]
    for number, result in kernel_pass.stores.items():
        operand = kernel_pass.operands[number]
        arrays[number][:] = narrowed(values[result][:: BLOCK if operand.per_block else 1], operand.dtype)
    terms = [values[value].astype(np.float64) ** (1 + squared) for value, _, squared, _ in kernel_pass.sums]
    return [np.bincount(places.get(summed.per, index * 0), term) for summed, term in zip(kernel_pass.sums, terms)]


def run_ledger_pass(code: LedgerPass, ledger: np.ndarray, rows: np.ndarray | slice) -> None:
    """Update those rows of the ledger."""
    with np.errstate(all="ignore"):
        values = _by_column(code.instructions, ledger[rows], _by_column(code.terms, ledger, []))
    for column, number in code.stores.items():
        ledger[rows, column] = values[number]


def _by_column(instructions: Sequence[Instruction], numbers: np.ndarray, terms: Sequence[np.ndarray]) -> list[Any]:
    values: list[Any] = []
    for op, args, detail, _ in instructions:
        if op == "number":
            values.append(numbers[:, detail])
        elif op == "across":
            values.append(terms[detail].sum())
        else:
            values.append(detail if op == "literal" else NUMPY_OPS[op](*[values[arg] for arg in args]))
    return values
