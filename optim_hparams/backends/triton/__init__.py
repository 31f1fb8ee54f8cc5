"""The `triton` back end: one launch runs a pass over all tensors, and one more adds up its sums.

Nothing here reads from the device. A kernel finds the clip factor and the decision to skip in the ledger.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from ...compiler.program import LedgerPass, Pass
from ..addresses import FIRST_CHUNK, KernelBackend
from ..batch import Batch, Launch, Tensors
from ..ledger import DeviceLedger, Ledger
from . import codegen, kernels, ledger_passes
from .launching import launch


class TritonBackend(KernelBackend):
    name = "triton"
    tile_columns = codegen.TILE_COLUMNS

    def ledger_device(self, device: torch.device) -> torch.device:
        return device

    def chunk_size(self, kernel_pass: Pass) -> int:
        # A chunk with sums ends in a reduction over all threads, which a longer one pays for less often.
        return 32_768 if kernel_pass.sums else 8192

    def starter(self, kernel_pass: Pass, table: np.ndarray, batch: Batch, ledger: Ledger) -> Callable[[], None]:
        assert isinstance(ledger, DeviceLedger)
        kernel, table_number = kernels.define_kernel(codegen.source(kernel_pass)), ledger.attach(table)
        tensors, chunks = len(table) - 1, int(table[-1, FIRST_CHUNK])
        columns = [] if kernel_pass.is_tiled else [summed.into for summed in kernel_pass.sums]
        per_chunk = torch.empty(max(len(columns) * chunks, 1), dtype=torch.float64, device=batch.device)
        columns_number = ledger.attach(np.array(columns, np.int64))

        def start() -> None:
            entries = ledger.copy_of(table_number)
            launch(kernel, (chunks,), entries, tensors, ledger.tensor, per_chunk)
            if columns:
                places = ledger.tensor, ledger.copy_of(columns_number)
                launch(kernels.add_chunks, (tensors, len(columns)), entries, table.shape[1], per_chunk, *places)

        return start

    def prepare_ledger_pass(self, ledger_pass: LedgerPass, ledger_rows: np.ndarray, ledger: Ledger) -> Launch:
        assert isinstance(ledger, DeviceLedger)
        return _LedgerPassLaunch(ledger_pass, ledger_rows, ledger)


class _LedgerPassLaunch(Launch):
    def __init__(self, ledger_pass: LedgerPass, ledger_rows: np.ndarray, ledger: DeviceLedger) -> None:
        self._kernel = kernels.define_kernel(ledger_passes.source(ledger_pass))
        self._ledger, self._tensors = ledger, len(ledger_rows)
        self._ledger_rows = ledger.attach(ledger_rows.astype(np.int64))

    def run(self, tensors: Tensors) -> None:
        ledger, grid = self._ledger, (-(-self._tensors // ledger_passes.ROWS_AT_ONCE),)
        launch(
            self._kernel, grid, ledger.copy_of(self._ledger_rows), self._tensors, ledger.tensor, *ledger.numbers.shape
        )
