"""What the two kernels share: the table of addresses through which one call reaches every tensor.

Work is cut into chunks, each for one thread or GPU program. A chunk is a run of elements, or of tiles in a pass that
sums rows or columns. Each chunk or tile leaves sums of its own, which are then added in a fixed order.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from ..compiler.program import Pass
from ..compiler.stages import LAYERS, LAYERS_ADDED, layer_sum_pass
from ..rules.value import Per
from .batch import Addresses, Backend, Batch, Launch, Scratch, Tensors
from .ledger import Ledger

# The columns of a tensor's row. UNITS are its elements or tiles, and SPAN is how many of them make a chunk. NUMBERS is
# where its row of the ledger starts. The addresses of the operands follow, then those of a tiled pass's sums.
FIRST_CHUNK, UNITS, SPAN, MATRICES, ROWS, COLUMNS, NUMBERS, ADDRESSES = range(8)

TILE_ROWS = 512  # fewer would make the columns' partial sums a noticeable share of the weights


def table_width(kernel_pass: Pass) -> int:
    return ADDRESSES + len(kernel_pass.operands) + (len(kernel_pass.sums) if kernel_pass.is_tiled else 0)


class KernelBackend(Backend):
    """A back end that compiles each pass to one kernel, which finds its tensors in a table of addresses."""

    tile_columns: int

    @abstractmethod
    def chunk_size(self, kernel_pass: Pass) -> int:
        """How many elements one thread or GPU program takes at a time."""

    @abstractmethod
    def starter(self, kernel_pass: Pass, table: np.ndarray, batch: Batch, ledger: Ledger) -> Callable[[], None]:
        """A function that runs the kernel, and leaves its sums per tensor in the ledger."""

    def prepare_pass(self, kernel_pass: Pass, batch: Batch, ledger: Ledger) -> Launch:
        return _KernelLaunch(self, kernel_pass, batch, ledger)


class _KernelLaunch(Launch):
    def __init__(self, backend: KernelBackend, kernel_pass: Pass, batch: Batch, ledger: Ledger) -> None:
        # A row for each tensor, and a last one that only counts the chunks.
        table = np.zeros((len(batch.shapes) + 1, table_width(kernel_pass)), np.int64)
        self._rows = table[:-1]
        self._rows[:, MATRICES : COLUMNS + 1] = batch.shapes
        self._rows[:, NUMBERS] = batch.ledger_rows * ledger.numbers.shape[1]
        self._changing: dict[str, int] = {}  # operands, with their columns
        for column, operand in enumerate(kernel_pass.operands, ADDRESSES):
            if operand.name in batch.addresses:
                self._rows[:, column] = batch.addresses[operand.name]
            else:
                self._changing[operand.name] = column

        self._layers: list[tuple[Scratch, Launch]] = []  # partial sums, with what adds them up
        if kernel_pass.is_tiled:
            self._cut_into_tiles(backend, kernel_pass, batch, ledger)
        else:
            self._rows[:, UNITS], self._rows[:, SPAN] = batch.sizes(Per.ELEMENT), backend.chunk_size(kernel_pass)
        # An empty tensor gets one empty chunk, so that every tensor has a sum.
        table[1:, FIRST_CHUNK] = _pieces(self._rows[:, UNITS], self._rows[:, SPAN]).cumsum()
        self._start = backend.starter(kernel_pass, table, batch, ledger)

    def _cut_into_tiles(self, backend: KernelBackend, kernel_pass: Pass, batch: Batch, ledger: Ledger) -> None:
        matrices, rows, columns = batch.shapes.T
        down, across = _pieces(rows, TILE_ROWS), _pieces(columns, backend.tile_columns)
        tile_size = np.minimum(rows, TILE_ROWS) * np.minimum(columns, backend.tile_columns)
        self._rows[:, UNITS] = matrices * down * across
        self._rows[:, SPAN] = backend.chunk_size(kernel_pass) // (tile_size + 1) + 1

        # Each tensor has one layer of row sums for each tile across, and so for columns.
        for column, summed in enumerate(kernel_pass.sums, ADDRESSES + len(kernel_pass.operands)):
            layers, sizes = across if summed.per == Per.ROW else down, batch.sizes(summed.per)
            self._rows[:, column] = batch.addresses[summed.into]
            if layers.max() > 1:
                partial = Scratch(layers * sizes, kernel_pass.real, batch.device)
                self._rows[:, column] = partial.addresses
                stacked = batch._replace(
                    shapes=np.column_stack([np.ones_like(layers), layers, sizes]),
                    addresses={LAYERS: partial.addresses, LAYERS_ADDED: batch.addresses[summed.into]},
                )
                self._layers.append((partial, backend.prepare_pass(layer_sum_pass(kernel_pass.real), stacked, ledger)))

    def locate(self, addresses: Addresses) -> None:
        for name, column in self._changing.items():
            self._rows[:, column] = addresses[name]

    def run(self, tensors: Tensors) -> None:
        self._start()
        for _, add_layers in self._layers:
            add_layers.run(tensors)


def _pieces(size: np.ndarray, most: np.ndarray | int) -> np.ndarray:
    return np.maximum(-(-size // most), 1)
