"""The table of addresses through which one kernel call reaches every tensor."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from .batch import Batch, Columns
from .program import GRAD, PARAM, Program

# The columns of a tensor's row. Its addresses follow, in the program's order.
NUMEL, FIRST_CHUNK, SCALAR_ROW, SEED, CLIPPED, ADDRESSES = range(6)


class Located(list[Tensor]):
    """Tensors with the addresses that this step's checks have read, which saves reading them again."""

    def __init__(self, tensors: Sequence[Tensor], addresses: np.ndarray) -> None:
        super().__init__(tensors)
        self.addresses = addresses


class TableBatch(Batch):
    """A batch whose tensors are cut into chunks of `chunk` elements, each the work of one thread or program."""

    chunk: int

    def __init__(self, program: Program, columns: Columns, rows: Sequence[int], clipped: Sequence[bool]) -> None:
        super().__init__(program, columns, rows, clipped)
        self.table = np.zeros((len(rows), ADDRESSES + len(columns)), dtype=np.int64)
        self.table[:, NUMEL] = list(map(Tensor.numel, columns[PARAM]))
        self.table[:, SCALAR_ROW] = self.rows
        self.table[:, CLIPPED] = self.clipped
        for number, column in enumerate(columns):
            self.table[:, ADDRESSES + number] = list(map(Tensor.data_ptr, column))
        # An empty tensor gets one empty chunk, so that every tensor has a sum of squares.
        self.chunk_counts = np.maximum(-(-self.table[:, NUMEL] // self.chunk), 1)
        self.table[:, FIRST_CHUNK] = np.cumsum(self.chunk_counts) - self.chunk_counts
        self.chunks = int(self.chunk_counts.sum())

    def _refresh(self, grads: Sequence[Tensor], seeds: np.ndarray | None = None) -> None:
        """Enter what changes from step to step."""
        self.table[:, ADDRESSES + GRAD] = (
            grads.addresses if isinstance(grads, Located) else np.fromiter(map(Tensor.data_ptr, grads), np.int64)
        )
        if seeds is not None:
            self.table[:, SEED] = seeds
