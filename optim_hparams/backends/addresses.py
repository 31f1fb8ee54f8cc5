"""What the two kernels share: the table of addresses through which one call reaches every tensor.

Work is cut into chunks, each for one thread or GPU program. A chunk is a run of elements, or of tiles in a pass that
sums rows or columns. Each chunk or tile leaves sums of its own, which are then added in a fixed order.
"""

from __future__ import annotations

from abc import abstractmethod
from operator import mul

import numpy as np
import torch
from torch import Tensor

from ..compiler.program import Pass
from ..rules.value import Per
from .batch import Backend, Batch, Numbers, ordered_sum

# The columns of a tensor's row. UNITS are its elements or tiles, and SPAN is how many of them make a chunk.
# The addresses of the operands follow, then those of the partial sums of a tiled pass.
FIRST_CHUNK, UNITS, SPAN, MATRICES, ROWS, COLUMNS, ADDRESSES = range(7)

TILE_ROWS = 512  # fewer would make the columns' partial sums a noticeable share of the weights


def table_width(walk: Pass) -> int:
    return ADDRESSES + len(walk.operands) + len(walk.sums) * walk.is_tiled


class KernelBackend(Backend):
    tile_columns: int

    @abstractmethod
    def chunk_size(self, walk: Pass) -> int:
        """In elements."""

    @abstractmethod
    def launch(self, walk: Pass, table: np.ndarray, numbers: Numbers, device: torch.device) -> list[Numbers]:
        """Run the kernel, and give its sums per tensor. The table's last row holds only the number of chunks."""

    def run(self, walk: Pass, batch: Batch, numbers: Numbers) -> list[Numbers]:
        table = np.zeros((len(batch.shapes) + 1, table_width(walk)), np.int64)
        own = table[:-1]
        own[:, MATRICES:ADDRESSES] = batch.shapes
        for column, operand in enumerate(walk.operands, ADDRESSES):
            own[:, column] = batch.addresses_of(operand.name)
        if walk.is_tiled:
            return self._run_tiled(walk, batch, table, numbers)
        _cut_into_chunks(table, own[:, MATRICES] * own[:, ROWS] * own[:, COLUMNS], self.chunk_size(walk))
        return self.launch(walk, table, numbers, batch.device)

    def _run_tiled(self, walk: Pass, batch: Batch, table: np.ndarray, numbers: Numbers) -> list[Tensor]:
        matrices, rows, columns = batch.shapes.T
        down, across = -(-rows // TILE_ROWS), -(-columns // self.tile_columns)
        tile_size = np.minimum(rows, TILE_ROWS) * np.minimum(columns, self.tile_columns)
        _cut_into_chunks(table, matrices * down * across, self.chunk_size(walk) // (tile_size + 1) + 1)

        partials = []  # each tensor has one layer of row sums for each tile across, and so for columns
        for column, summed in enumerate(walk.sums, ADDRESSES + len(walk.operands)):
            layers, sizes = across if summed.per == Per.ROW else down, batch.sizes(summed.per)
            lengths = layers * sizes
            memory = torch.empty(int(lengths.sum()), dtype=walk.real, device=batch.device)
            table[:-1, column] = memory.data_ptr() + (np.cumsum(lengths) - lengths) * memory.itemsize
            partials.append((memory, layers.tolist(), sizes.tolist()))
        self.launch(walk, table, numbers, batch.device)
        return [_add_layers(*partial) for partial in partials]


def _cut_into_chunks(table: np.ndarray, units: np.ndarray, span: np.ndarray | int) -> None:
    table[:-1, UNITS], table[:-1, SPAN] = units, span
    # An empty tensor gets one empty chunk, so that every tensor has a sum.
    table[1:, FIRST_CHUNK] = np.maximum(-(-units // span), 1).cumsum()


def _add_layers(memory: Tensor, layers: list[int], sizes: list[int]) -> Tensor:
    """Each tensor's sums, end to end, from its layers of partial sums."""
    if set(layers) == {1}:
        return memory
    sums = memory.new_empty(sum(sizes))
    for own, partial, count in zip(sums.split(sizes), memory.split(list(map(mul, layers, sizes))), layers):
        own.copy_(partial if count == 1 else ordered_sum(partial.view(count, len(own)), (0,))[0])
    return sums
