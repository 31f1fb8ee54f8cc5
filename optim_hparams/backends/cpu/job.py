"""The block of integers that tells a kernel's threads what to do."""

from __future__ import annotations

import numpy as np

CHUNK = 32_768

# NUMBERS is the table of scalars when updating, and each chunk's result when measuring.
NEXT_CHUNK, CHUNKS, TENSORS, TABLE, TABLE_WIDTH, NUMBERS, FACTORS = range(7)


def describe(table: np.ndarray, chunks: int, numbers: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """The caller keeps the arrays alive while the kernel runs."""
    fields = [0, chunks, len(table), table.ctypes.data, table.shape[1], numbers.ctypes.data, factors.ctypes.data]
    return np.array(fields, dtype=np.int64)
