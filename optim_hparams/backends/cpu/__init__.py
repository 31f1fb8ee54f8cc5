"""The `cpu` back end: a Numba kernel, vectorised and threaded, called once for all tensors."""

from __future__ import annotations

import ctypes
import functools
import sys

import numpy as np
import torch

from ...compiler.program import Pass
from ..addresses import COLUMNS, FIRST_CHUNK, MATRICES, ROWS, KernelBackend
from . import cache, codegen, threads

_ELEMENTS_PER_THREAD = 16_384  # below this, waking another thread costs more than it saves


@functools.cache
def _c_library() -> tuple[ctypes.CDLL, int, int]:
    """The library, and the addresses of its functions that get and set a thread's floating-point modes."""
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    getter, setter = (ctypes.cast(f, ctypes.c_void_p).value or 0 for f in (library.fegetenv, library.fesetenv))
    return library, getter, setter


class CpuBackend(KernelBackend):
    name = "cpu"
    tile_columns = codegen.TILE_COLUMNS

    def chunk_size(self, walk: Pass) -> int:
        return 32_768

    def launch(self, walk: Pass, table: np.ndarray, numbers: np.ndarray | None, device: torch.device) -> list:
        chunks = int(table[-1, FIRST_CHUNK])
        sums = np.empty((0 if walk.is_tiled else len(walk.sums), chunks))
        # torch.set_flush_denormal reaches only its own thread, so the others take this one's modes while they work.
        library, get_modes, set_modes = _c_library()
        modes = (ctypes.c_int64 * 16)()
        library.fegetenv(modes)
        request = codegen.Request(
            0, chunks, table.ctypes.data, 0 if numbers is None else numbers.ctypes.data, sums.ctypes.data,
            get_modes, set_modes, ctypes.addressof(modes),
        )  # fmt: skip
        words = (ctypes.c_int64 * len(request))(*request)
        useful = min(chunks, int((table[:, MATRICES] * table[:, ROWS]) @ table[:, COLUMNS]) // _ELEMENTS_PER_THREAD)
        kernel = cache.kernel(codegen.source(walk))
        threads.run(kernel, ctypes.addressof(words), max(1, min(torch.get_num_threads(), useful)))
        if not len(sums):
            return []
        with np.errstate(all="ignore"):
            return list(np.add.reduceat(sums, table[:-1, FIRST_CHUNK], axis=1))
