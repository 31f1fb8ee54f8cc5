"""The `triton` back end: one launch updates all tensors, and two more measure their gradients.

Nothing here reads from the device: the update kernel takes the clip factor and the decision to skip from
the squares in device memory.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batch import FIRST_TENSOR, Columns, upload
from ..program import GRAD, Program
from ..table import FIRST_CHUNK, TableBatch
from . import kernels, source


class TritonBatch(TableBatch):
    name = "triton"
    chunk = source.CHUNK

    def __init__(self, program: Program, columns: Columns, rows: Sequence[int], clipped: Sequence[bool]) -> None:
        super().__init__(program, columns, rows, clipped)
        self._owners = upload(np.repeat(np.arange(len(rows), dtype=np.int32), self.chunk_counts), self.device)
        # The measuring kernel writes every chunk's sum twice: zeroed where unclipped, then as it is.
        firsts = self.chunks + self.table[:, FIRST_CHUNK]
        totals = [[0, self.chunks], [self.chunks, 2 * self.chunks]]
        spans = np.concatenate([totals, np.stack([firsts, firsts + self.chunk_counts], axis=1)])
        self._spans = upload(spans.astype(np.int64), self.device)

    def measure(self, grads: Sequence[Tensor]) -> Tensor:
        self._refresh(grads)
        per_chunk = torch.empty(2 * self.chunks, dtype=torch.float64, device=self.device)
        squares = torch.empty(FIRST_TENSOR + len(grads), dtype=torch.float64, device=self.device)
        kernel = kernels.define_kernel(source.measure_source(self.program.variant.grad_dtype, self.table.shape[1]))
        self._launch(kernel, self.chunks, upload(self.table, self.device), self._owners, per_chunk)
        self._launch(kernels.sum_spans, len(squares), per_chunk, self._spans, squares)
        return squares

    def update(self, columns: Columns, scalars: np.ndarray, seeds: np.ndarray | None, squares: Tensor | None) -> None:
        self._refresh(columns[GRAD], seeds)
        table, numbers = upload(self.table, self.device), upload(scalars, self.device)
        kernel = kernels.define_kernel(source.update_source(self.program))
        # A kernel that neither clips nor skips never reads its last argument.
        self._launch(kernel, self.chunks, table, self._owners, numbers, numbers if squares is None else squares)

    def _launch(self, kernel: Any, programs: int, *args: Tensor) -> None:
        with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
            kernel[(programs,)](*args, **source.launch_options(is_amd=torch.version.hip is not None))
