"""The `triton` back end: one launch runs a pass over all tensors, and one more adds up its sums.

Nothing here reads from the device. A kernel finds the clip factor and the decision to skip among its numbers.
"""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...compiler.program import Pass
from ..addresses import FIRST_CHUNK, KernelBackend
from ..batch import upload
from . import codegen, kernels


class TritonBackend(KernelBackend):
    name = "triton"
    keeps_numbers_on_device = True
    tile_columns = codegen.TILE_COLUMNS

    def chunk_size(self, walk: Pass) -> int:
        # A chunk with sums ends in a reduction over all threads, which a longer one pays for less often.
        return 32_768 if walk.sums else 8192

    def launch(self, walk: Pass, table: np.ndarray, numbers: Tensor | None, device: torch.device) -> list[Tensor]:
        tensors, chunks, count = len(table) - 1, int(table[-1, FIRST_CHUNK]), 0 if walk.is_tiled else len(walk.sums)
        entries = upload(table, device)
        per_chunk = torch.empty(max(count * chunks, 1), dtype=torch.float64, device=device)
        kernel = kernels.define_kernel(codegen.source(walk))
        self._start(kernel, (chunks,), entries, tensors, per_chunk if numbers is None else numbers, per_chunk)
        if not count:
            return []
        sums = torch.empty(count, tensors, dtype=torch.float64, device=device)
        self._start(kernels.add_chunks, (tensors, count), entries, table.shape[1], per_chunk, sums)
        return list(sums)

    def _start(self, kernel: Any, grid: tuple[int, ...], entries: Tensor, *args: Any) -> None:
        with torch.cuda.device(entries.device) if entries.is_cuda else contextlib.nullcontext():
            kernel[grid](entries, *args, **codegen.launch_options(is_amd=torch.version.hip is not None))
