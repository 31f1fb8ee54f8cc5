"""The `cpu` back end: a Numba kernel, vectorised and threaded, called once for all tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..batch import TOTAL, Columns
from ..program import GRAD, Program
from ..table import FIRST_CHUNK, NUMEL, TableBatch
from . import cache, job, source, threads

_ELEMENTS_PER_THREAD = 16_384  # below this, waking another thread costs more than it saves


class CpuBatch(TableBatch):
    name = "cpu"
    chunk = job.CHUNK

    def __init__(self, program: Program, columns: Columns, rows: Sequence[int], clipped: Sequence[bool]) -> None:
        super().__init__(program, columns, rows, clipped)
        self._update_kernel = cache.kernel(source.update_source(program))
        self._useful_threads = max(1, min(self.chunks, int(self.table[:, NUMEL].sum()) // _ELEMENTS_PER_THREAD))
        self._unit_factors = np.ones(len(rows))

    def measure(self, grads: Sequence[Tensor]) -> Tensor:
        self._refresh(grads)
        per_chunk = np.empty(self.chunks)
        self._run(cache.kernel(source.measure_source(self.program.variant.grad_dtype)), per_chunk, self._unit_factors)
        # Chunks are added in a fixed order, so the number of threads does not change the result.
        with np.errstate(over="ignore"):
            per_tensor = np.add.reduceat(per_chunk, self.table[:, FIRST_CHUNK])
            totals = per_tensor[self.clipped].sum(), per_tensor.sum()
        return torch.from_numpy(np.concatenate([totals, per_tensor]))

    def update(self, columns: Columns, scalars: np.ndarray, seeds: np.ndarray | None, squares: Tensor | None) -> None:
        factors = self._unit_factors
        if squares is not None:
            sums = squares.numpy()
            if self.program.variant.skip_nonfinite and not math.isfinite(sums[TOTAL]):
                return
            if self.program.scales_gradient:
                factors = self._clip_factors(scalars, sums)
        self._refresh(columns[GRAD], seeds)
        self._run(self._update_kernel, scalars, factors)

    def _run(self, kernel: int, numbers: np.ndarray, factors: np.ndarray) -> None:
        work = job.describe(self.table, self.chunks, numbers, factors)
        threads.run(kernel, work.ctypes.data, min(torch.get_num_threads(), self._useful_threads))
